#include "ops/delta/cpu/chunk.h"

#include "cpu/copy.h"
#include "cpu/gemm.h"
#include "cpu/math.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Tokens of all zeros leave the state as it is.
void pad(const Head& head, const Chunk& chunk, int length) {
  const int rows = kChunk - length;
  clear(chunk.q.from(length), rows, head.keys);
  clear(chunk.k.from(length), rows, head.keys);
  clear(chunk.decay.from(length), rows, head.keys);
  clear(chunk.v.from(length), rows, head.values);
  if (head.problem.beta_per_channel) clear(chunk.beta.from(length), rows, head.values);
}

// Turns g into a, and finds Qh, Kh and gamma.
void decay_from_start(const Chunk chunk, int keys) {
  for (int col = 0; col < keys; col += kLanes) {
    Vec log_total{};
    Vec total = splat(1.0F);
    for (int i = 0; i < kChunk; ++i) {
      const Vec g = load(chunk.decay[i] + col);
      const Vec a = exp(g);
      log_total += g;
      total *= a;
      store(chunk.decay[i] + col, a);
      store(chunk.readers[i] + col, total * load(chunk.q[i] + col));
      store(chunk.readers[kChunk + i] + col, total * load(chunk.k[i] + col));
    }
    // Rounding in gamma compounds from chunk to chunk, so it does not come from the running product.
    const SplitExp gamma = split_exp(log_total);
    store(chunk.gamma[0] + col, gamma.whole);
    store(chunk.gamma[1] + col, gamma.rest);
  }
}

// Finds M, L and Kw. When token i has its turn, row j of `writers` holds k_j a(j, i].
void pair_tokens(const Chunk chunk, int keys) {
  constexpr int kGroup = 4;  // keys that share the loads of token i
  clear(chunk.writers, kChunk, keys);
  for (int i = 0; i < kChunk; ++i) {
    copy(chunk.k.from(i), chunk.writers.from(i), 1, keys);
    for (int first = 0; first <= i; first += kGroup) {
      Vec dots[2 * kGroup] = {};
      for (int col = 0; col < keys; col += kLanes) {
        const Vec q = load(chunk.q[i] + col);
        const Vec k = load(chunk.k[i] + col);
        const Vec next_decay = i + 1 < kChunk ? load(chunk.decay[i + 1] + col) : splat(1.0F);
        HW_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const Vec key = load(chunk.writers[first + j] + col);
          dots[2 * j] = fma(q, key, dots[2 * j]);
          dots[2 * j + 1] = fma(k, key, dots[2 * j + 1]);
          store(chunk.writers[first + j] + col, key * next_decay);
        }
      }
      store_sums<2 * kGroup>(&chunk.pairs[i][first].qk, dots);
    }
  }
}

// Value channels are independent, so a vector of them goes down the whole chunk with U in registers.
template <bool kWithOutput>
void substitute(const Head& head, const Chunk chunk, Matrix reads) {
  const bool per_channel = head.problem.beta_per_channel;
  const float scale = head.problem.scale;
  for (int col = 0; col < head.values; col += kLanes) {
    Vec u[kChunk];
    HW_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      Vec recalled = load(reads[kChunk + i] + col);
      HW_UNROLL
      for (int j = 0; j < i; ++j) recalled = fma(chunk.pairs[i][j].kk, u[j], recalled);
      const Vec residual = load(chunk.v[i] + col) - recalled;
      u[i] = load_beta(chunk, per_channel, i, col) * residual;
      store(chunk.u[i] + col, u[i]);

      if constexpr (kWithOutput) {
        Vec o = load(reads[i] + col);
        HW_UNROLL
        for (int j = 0; j <= i; ++j) o = fma(chunk.pairs[i][j].qk, u[j], o);
        store(reads[i] + col, scale * o);
      } else {
        store(chunk.v[i] + col, residual);
      }
    }
  }
}

}  // namespace

void prepare(const Head& head, const Span& span, const Chunk& chunk) {
  head.read_tokens(span, chunk);
  pad(head, chunk, static_cast<int>(span.length));
  decay_from_start(chunk, head.keys);
  pair_tokens(chunk, head.keys);
}

void solve_with_output(const Head& head, const Chunk& chunk, Matrix state, Matrix reads) {
  multiply({2 * kChunk, head.values, head.problem.key_dim}, chunk.readers, state, reads, head.upcoming);
  substitute<true>(head, chunk, reads);
}

void solve(const Head& head, const Chunk& chunk, Matrix state, Matrix reads) {
  multiply({kChunk, head.values, head.problem.key_dim}, chunk.readers.from(kChunk), state, reads.from(kChunk),
           head.upcoming);
  substitute<false>(head, chunk, reads);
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
