#include "ops/delta/cpu/chunk.h"

#include "cpu/copy.h"
#include "cpu/gemm.h"
#include "ops/delta/cpu/decays.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Value channels are independent, so a panel of them goes down the whole chunk while its part of the state
// stays in the first-level cache.
template <bool kDplr>
void substitute(const Head& head, const Chunk chunk, Matrix state, Matrix o) {
  const int depth = head.problem.key_dim;
  const bool per_channel = head.problem.beta_per_channel;
  const float scale = head.problem.scale;
  const Matrix m = chunk.pairs;
  const Matrix l = chunk.pairs.from(kChunk);
  const auto to_u = [&](int row, int col, Vec p) HW_INLINE_LAMBDA {
    if constexpr (kDplr) return p;
    const Vec residual = load(chunk.v[row] + col) - p;
    store(chunk.v[row] + col, residual);
    return load_beta(chunk, per_channel, row, col) * residual;
  };

  for (int col = 0; col < head.values; col += kTileCols) {
    for (int row = 0; row < kChunk; row += kTileRows) {
      with_tile(row, col, head.values, [&](const auto zeros) HW_INLINE_LAMBDA {
        head.upcoming.fetch(lines_per_tile(depth));
        auto p = zeros;
        p.add(chunk.readers.from(kChunk), state, 0, depth);
        if constexpr (kDplr) p.template add<Triangle::kStrictlyLower>(l.from(0, kChunk), chunk.v, kChunk);
        p.template solve<Triangle::kStrictlyLower>(l, chunk.u, kChunk, to_u);
        if (o.data == nullptr) return;

        head.upcoming.fetch(lines_per_tile(depth));
        auto output = zeros;
        output.add(chunk.readers, state, 0, depth);
        if constexpr (kDplr) output.template add<Triangle::kLower>(m.from(0, kChunk), chunk.v, kChunk);
        output.template add<Triangle::kLower>(m, chunk.u, kChunk);
        output.finish([=](int i, int j, Vec x) { store(o[i] + j, scale * x); });
      });
    }
  }
}

}  // namespace

// A short chunk is filled with tokens of all zeros, which leave the state as it is.
void prepare_keys(const Head& head, const Span& span, const Chunk& chunk) {
  const int length = static_cast<int>(span.length);
  const auto pad = [&](Matrix rows) { clear(rows.from(length), kChunk - length, head.keys); };
  head.read_keys(span, chunk);
  pad(chunk.keys.q);
  pad(chunk.keys.k);
  if (head.problem.rule == Rule::kDplr) {
    pad(chunk.keys.a);
    pad(chunk.keys.b);
  }
  if (head.problem.rule == Rule::kGatedDelta) find_gram(head, chunk);
}

void prepare_values(const Head& head, const Span& span, const Chunk& chunk) {
  const int length = static_cast<int>(span.length);
  head.read_values(span, chunk);
  clear(chunk.v.from(length), kChunk - length, head.values);
  if (head.problem.beta_per_channel) clear(chunk.beta.from(length), kChunk - length, head.values);
  if (head.problem.rule == Rule::kGatedDelta) {
    for (int token = length; token < kChunk; ++token) chunk.decay[0][token] = 0.0F;
    apply_head_decay(head, chunk);
  } else {
    clear(chunk.decay.from(length), kChunk - length, head.keys);
    apply_channel_decays(head, chunk);
  }
}

void solve(const Head& head, const Chunk& chunk, Matrix state, Matrix o) {
  (head.problem.rule == Rule::kDplr ? substitute<true> : substitute<false>)(head, chunk, state, o);
}

void advance(const Head& head, const Chunk& chunk, Matrix from, Matrix to, Matrix left, Matrix right,
             int depth) {
  const Matrix gamma = chunk.gamma;
  gemm({head.keys, head.values, depth}, Transposed{left}, right, head.upcoming,
       [=](int row, int col, Vec update) {
         const Vec old = load(from[row] + col);
         store(to[row] + col, fma(gamma(0, row), old, fma(gamma(1, row), old, update)));
       });
}

}  // namespace headwater::delta::cpu::HW_ISA
