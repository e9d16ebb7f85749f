// Puts a call's new keys and values in the cache, and rotates the keys and the queries. A pair of channels
// (x, y) becomes (x cos - y sin, y cos + x sin).
#include <algorithm>

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "ops/attention/params.h"

namespace headwater::attention::cpu {
namespace {

using namespace headwater::cpu;  // NOLINT(google-build-using-namespace): the copy layer and its dispatch

constexpr std::int64_t kTaskTokens = 16;

// The angles of one position. By default it rotates nothing.
class Rotation {
 public:
  Rotation() = default;

  Rotation(const Append& tokens, std::int64_t position) : interleaved_(tokens.interleaved) {
    if (!tokens.cos) return;
    pairs_ = tokens.pairs;
    const std::int64_t row = std::min<std::int64_t>(position, tokens.positions - 1);
    const auto read_angles = [&](const View& table, Matrix to) {
      HW_DISPATCH(read)({address(table, row, 0, 0), table.dtype, 1, pairs_, 0, table.stride[1]}, to);
    };
    read_angles(tokens.cos, {cos_, 0});
    read_angles(tokens.sin, {sin_, 0});
  }

  void apply(float* channels) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      float& first = channels[interleaved_ ? 2 * pair : pair];
      float& second = channels[interleaved_ ? 2 * pair + 1 : pair + pairs_];
      const float x = first;
      first = x * cos_[pair] - second * sin_[pair];
      second = second * cos_[pair] + x * sin_[pair];
    }
  }

 private:
  int pairs_ = 0;
  bool interleaved_ = false;
  float cos_[kMaxHeadDim / 2] = {};
  float sin_[kMaxHeadDim / 2] = {};
};

void move_token(const View& from, const Slot& source, const View& to, const Slot& target, int heads, int dim,
                const Rotation& rotation) {
  auto* const read_row = HW_DISPATCH(read);
  auto* const write_row = HW_DISPATCH(write);
  float channels[kMaxHeadDim];
  for (int head = 0; head < heads; ++head) {
    read_row(head_rows(from, source.batch, source.token, head, 1, dim), {channels, 0});
    rotation.apply(channels);
    write_row({channels, 0}, head_rows(to, target.batch, target.token, head, 1, dim));
  }
}

// Calls body(sequence, index within it, slot) for each token that is in use.
template <typename Body>
void for_each_token(const Side& side, Body body) {
  parallel_for(side.sequences.block_capacity(kTaskTokens), [&](std::int64_t number, int /*worker*/) {
    const Block block = side.sequences.block(number, kTaskTokens);
    const Span used = side.span(block.sequence);
    const std::int64_t end = std::min(block.span.begin + block.span.length, used.begin + used.length);
    for (std::int64_t token = block.span.begin; token < end; ++token) {
      body(block.sequence, static_cast<int>(token - used.begin), Slot{used.batch, token});
    }
  });
}

}  // namespace

void append(const Problem& problem, const Append& tokens, const Execution& /*execution*/) {
  const Cache& cache = problem.cache;
  if (tokens.k) {
    for_each_token(problem.keys, [&](std::int64_t sequence, int index, const Slot& source) {
      const Span room = cache.appended(sequence, index + 1);
      if (room.length <= index) return;
      const Slot target = cache.slot(room, index);
      const Rotation rotation(tokens, room.begin + index);
      move_token(tokens.k, source, problem.k, target, problem.key_heads, problem.key_dim, rotation);
      move_token(tokens.v, source, problem.v, target, problem.key_heads, problem.value_dim, {});
    });
  }
  if (tokens.cos) {
    for_each_token(problem.queries, [&](std::int64_t sequence, int index, const Slot& slot) {
      const Rotation rotation(tokens,
                              cache.appended(sequence, 0).begin + (tokens.advance_queries ? index : 0));
      move_token(problem.q, slot, tokens.rotated_q, slot, problem.heads, problem.key_dim, rotation);
    });
  }
}

}  // namespace headwater::attention::cpu
