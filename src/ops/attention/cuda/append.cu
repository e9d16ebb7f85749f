// Copies a call's new keys and values to the cache, and applies the rotary embedding to its keys and queries:
//
//   (x, y) -> (x cos - y sin, x sin + y cos)        for each pair of channels
//
// A warp takes one head of one token: the first warps a key and its value, and the rest a query.
#include <algorithm>
#include <cstdint>

#include "cuda/fetch.cuh"
#include "cuda/launch.h"
#include "cuda/padding.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda {
namespace {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

constexpr int kWarps = 4;
constexpr int kChannelsPerLane = kMaxHeadDim / kWarpSize;
constexpr int kPairsPerLane = kChannelsPerLane / 2;

// Evenly spaced elements of a view, dealt to the lanes.
struct Run {
  const View& view;
  std::int64_t offset;
  std::int64_t step;

  static HW_DEVICE Run of(const View& view, const Slot& slot, int head) {
    return {view, view.offset(slot.batch, slot.token, head), view.stride[3]};
  }

  HW_DEVICE Run from(int first, int spacing = 1) const {
    return {view, offset + first * step, spacing * step};
  }

  template <int kPerLane>
  HW_DEVICE Fetched<kPerLane> fetch(int count) const {
    return {view, offset + lane_id() * step, kWarpSize * step, ceil_div(count - lane_id(), kWarpSize)};
  }

  template <int kPerLane, typename F>
  HW_DEVICE void store(int count, F value) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int element = i * kWarpSize + lane_id();
      if (element < count) store_float(view, offset + element * step, value(i));
    }
  }
};

HW_DEVICE void copy(const Run& from, const Run& to, int count) {
  if (count == 0) return;
  const auto x = from.fetch<kChannelsPerLane>(count).floats();
  to.store<kChannelsPerLane>(count, [&](int i) { return x[i]; });
}

HW_DEVICE void rotate(const Append& tokens, std::int64_t position, const Run& from, const Run& to) {
  const int pairs = tokens.pairs;
  const int spacing = tokens.interleaved ? 2 : 1;
  const int partner = tokens.interleaved ? 1 : pairs;
  const std::int64_t row = std::min<std::int64_t>(position, tokens.positions - 1);
  const auto fetch = [&](const Run& run) { return run.fetch<kPairsPerLane>(pairs); };
  const auto angles = [&](const View& table) { return Run{table, table.offset(row, 0, 0), table.stride[1]}; };

  const Fetched<kPairsPerLane> raw[] = {fetch(from.from(0, spacing)), fetch(from.from(partner, spacing)),
                                        fetch(angles(tokens.cos)), fetch(angles(tokens.sin))};
  const auto x = raw[0].floats();
  const auto y = raw[1].floats();
  const auto cos = raw[2].floats();
  const auto sin = raw[3].floats();
  to.from(0, spacing).store<kPairsPerLane>(pairs, [&](int i) { return x[i] * cos[i] - y[i] * sin[i]; });
  to.from(partner, spacing).store<kPairsPerLane>(pairs, [&](int i) { return x[i] * sin[i] + y[i] * cos[i]; });
}

// A query or a key.
HW_DEVICE void embed(const Append& tokens, std::int64_t position, const Run& from, const Run& to, int dim) {
  const int rotated = tokens.cos ? 2 * tokens.pairs : 0;
  if (rotated > 0) rotate(tokens, position, from, to);
  copy(from.from(rotated), to.from(rotated), dim - rotated);
}

// One head of one of a side's tokens.
struct Row {
  Slot slot;
  int head;
  std::int64_t sequence = kNoSequence;
  int index = 0;  // within the sequence

  HW_DEVICE Row(const Side& side, int heads, std::int64_t number)
      : slot{number / heads / side.sequences.tokens, number / heads % side.sequences.tokens},
        head(static_cast<int>(number % heads)) {
    sequence = find_sequence(side.sequences, side.used, slot.batch, slot.token);
    if (sequence != kNoSequence) index = static_cast<int>(slot.token - side.sequences.span(sequence).begin);
  }

  HW_DEVICE Run in(const View& view) const { return Run::of(view, slot, head); }
};

HW_DEVICE void append_key(const Problem& problem, const Append& tokens, const Row& row) {
  if (row.sequence == kNoSequence) return;
  const Span fresh = problem.cache.appended(row.sequence, row.index + 1);
  if (row.index >= fresh.length) return;
  const Slot slot = problem.cache.slot(fresh, row.index);
  embed(tokens, fresh.begin + row.index, row.in(tokens.k), Run::of(problem.k, slot, row.head),
        problem.key_dim);
  copy(row.in(tokens.v), Run::of(problem.v, slot, row.head), problem.value_dim);
}

HW_DEVICE void rotate_query(const Problem& problem, const Append& tokens, const Row& row) {
  if (row.sequence == kNoSequence) return;
  const std::int64_t first = problem.cache.appended(row.sequence, 0).begin;
  embed(tokens, first + (tokens.advance_queries ? row.index : 0), row.in(problem.q), row.in(tokens.rotated_q),
        problem.key_dim);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    append_rows(const __grid_constant__ Problem problem, const __grid_constant__ Append tokens,
                std::int64_t key_rows, std::int64_t query_rows) {
  const std::int64_t number = std::int64_t{blockIdx.x} * kWarps + warp_id();
  if (number < key_rows) {
    append_key(problem, tokens, Row(problem.keys, problem.key_heads, number));
  } else if (number - key_rows < query_rows) {
    rotate_query(problem, tokens, Row(problem.queries, problem.heads, number - key_rows));
  }
}

std::int64_t rows_of(const Side& side, int heads) {
  return side.sequences.batch * side.sequences.tokens * heads;
}

}  // namespace

void append(const Problem& problem, const Append& tokens, const Execution& execution) {
  const DeviceGuard guard(problem.device.index);
  const std::int64_t key_rows = tokens.k ? rows_of(problem.keys, problem.key_heads) : 0;
  const std::int64_t query_rows = tokens.cos ? rows_of(problem.queries, problem.heads) : 0;
  const std::int64_t blocks = ceil_div<std::int64_t>(key_rows + query_rows, kWarps);
  launch(append_rows, {"appending to the cache", blocks, kWarps * kWarpSize, 0, stream_of(execution)},
         problem, tokens, key_rows, query_rows);
}

}  // namespace headwater::attention::cuda
