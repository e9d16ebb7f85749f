// One decay for the whole head. With E_ij = e(j, i] on and below the diagonal:
//
//   [M; L] = [E; E] * ([Q; K] K^T)
//
//   dq_i = e(start, i] dQh_i + (Nm K)_i                                      Nm = E * dM
//   dk_i = e(start, i] dAh_i + e(i, end] dW_i + (Nm^T Q + (Nl + Nl^T) K)_i   Nl = E * dL, for j < i
#include "cpu/gemm.h"
#include "cpu/math.h"
#include "ops/delta/cpu/decays.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

void scale_rows(Matrix from, const float* factors, Matrix to, int cols) {
  for (int row = 0; row < kChunk; ++row) {
    const Vec factor = splat(factors[row]);
    for (int col = 0; col < cols; col += kLanes) store(to[row] + col, factor * load(from[row] + col));
  }
}

// Fills `between` and `gamma`.
void multiply_decays(const Chunk chunk, int keys) {
  float e[kChunk];
  for (int col = 0; col < kChunk; col += kLanes) store(e + col, exp(load(chunk.decay[0] + col)));
  for (int col = 0; col < kChunk; col += kLanes) {
    const Ints token = lane_numbers() + col;
    Vec product{};
    for (int i = 0; i < kChunk; ++i) {
      product = token == i ? splat(1.0F) : product * e[i];
      store(chunk.between[i] + col, product);
    }
  }
  float log_total = 0.0F;
  for (int i = 0; i < kChunk; ++i) {
    log_total += chunk.decay(0, i);
    chunk.between[kChunk][i] = e[0] * chunk.between(i, 0);
  }
  // Rounding in gamma compounds from chunk to chunk, so it does not come from the running product.
  const SplitExp gamma = split_exp(splat(log_total));
  for (int col = 0; col < keys; col += kLanes) {
    store(chunk.gamma[0] + col, gamma.whole);
    store(chunk.gamma[1] + col, gamma.rest);
  }
}

void find_dg(const Head& head, const Chunk& chunk, const BackwardScratch& scratch) {
  float by_readers[2 * kChunk];
  float by_writers[kChunk];
  row_dots(chunk.readers, scratch.d_decayed, 2 * kChunk, head.keys, by_readers);
  row_dots(chunk.writers, scratch.d_decayed.from(2 * kChunk), kChunk, head.keys, by_writers);
  Vec d_gamma{};
  for (int col = 0; col < head.keys; col += kLanes) d_gamma += load(scratch.d_gamma[0] + col);

  // As i comes down, these are the terms whose decay reaches i or past it: from the start, and from token j.
  float from_start = chunk.between(kChunk, kChunk - 1) * sum(d_gamma);
  float* from_token = by_writers;
  for (int i = kChunk - 1; i >= 0; --i) {
    from_start += by_readers[i] + by_readers[kChunk + i];
    float dg = from_start;
    for (int j = 0; j < i; ++j) {
      from_token[j] += scratch.d_pairs(i, j) * chunk.pairs(i, j) +
                       scratch.d_pairs(kChunk + i, j) * chunk.pairs(kChunk + i, j);
      dg += from_token[j];
    }
    scratch.dg[0][i] = dg;
  }
}

}  // namespace

void find_gram(const Head& head, const Chunk& chunk) {
  const KeyRows keys = chunk.keys;
  for (int i = 0; i < kChunk; ++i) {
    multiply_keys(keys.q[i], keys.k[i], keys.k, i + 1, head.keys, chunk.gram[i], chunk.gram[kChunk + i],
                  nullptr);
  }
}

void apply_head_decay(const Head& head, const Chunk& chunk) {
  multiply_decays(chunk, head.keys);
  for (int row = 0; row < 2 * kChunk; ++row) {
    for (int col = 0; col < kChunk; col += kLanes) {
      store(chunk.pairs[row] + col, load(chunk.between[row % kChunk] + col) * load(chunk.gram[row] + col));
    }
  }
  scale_rows(chunk.keys.q, chunk.between[kChunk], chunk.readers, head.keys);
  scale_rows(chunk.keys.k, chunk.between[kChunk], chunk.readers.from(kChunk), head.keys);
  scale_rows(chunk.keys.k, chunk.between[kChunk - 1], chunk.writers, head.keys);
}

void undo_head_decay(const Head& head, const Chunk& chunk, const BackwardScratch& scratch) {
  find_dg(head, chunk, scratch);

  float weights[2 * kChunk][kChunk] = {};  // [Nm; Nl + Nl^T]
  for (int i = 0; i < kChunk; ++i) {
    weights[i][i] = scratch.d_pairs(i, i);
    for (int j = 0; j < i; ++j) {
      weights[i][j] = chunk.between(i, j) * scratch.d_pairs(i, j);
      weights[kChunk + i][j] = weights[kChunk + j][i] = chunk.between(i, j) * scratch.d_pairs(kChunk + i, j);
    }
  }

  const Matrix n{weights[0], kChunk};
  const Matrix d_decayed = scratch.d_decayed;
  const KeyRows d_keys = scratch.d_keys;
  const float* from_start = chunk.between[kChunk];
  const float* to_end = chunk.between[kChunk - 1];
  gemm({kChunk, head.keys, kChunk}, n, chunk.keys.k, head.upcoming, [=](int row, int col, Vec x) {
    store(d_keys.q[row] + col, fma(from_start[row], load(d_decayed[row] + col), x));
  });
  gemm({kChunk, head.keys, 2 * kChunk}, Transposed{n}, chunk.keys.q, head.upcoming,
       [=](int row, int col, Vec x) {
         x = fma(from_start[row], load(d_decayed[kChunk + row] + col), x);
         store(d_keys.k[row] + col, fma(to_end[row], load(d_decayed[2 * kChunk + row] + col), x));
       });
}

}  // namespace headwater::delta::cpu::HW_ISA
