#include "ops/delta/cpu/step.h"

#include "cpu/copy.h"
#include "cpu/math.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Puts a in `gamma`, and a q and a k in the first two rows of `readers`. Returns q . k.
float decay_token(const Head& head, const Chunk chunk, int token) {
  Vec q_dot_k{};
  for (int col = 0; col < head.keys; col += kLanes) {
    const SplitExp a = split_exp(load(chunk.decay[token] + col));
    const Vec q = load(chunk.q[token] + col);
    const Vec k = load(chunk.k[token] + col);
    store(chunk.gamma[0] + col, a.whole);
    store(chunk.gamma[1] + col, a.rest);
    store(chunk.readers[0] + col, (a.whole + a.rest) * q);
    store(chunk.readers[1] + col, (a.whole + a.rest) * k);
    q_dot_k = fma(q, k, q_dot_k);
  }
  return sum(q_dot_k);
}

// The state comes from main memory, so it is read in the order in which it is stored.
void read_pass(const Head& head, Matrix readers, Matrix state, float* by_q, float* by_k) {
  constexpr int kRows = 4;
  const int values = head.values;
  clear({by_q, 0}, 1, values);
  clear({by_k, 0}, 1, values);
  for (int first = 0; first < head.keys; first += kRows) {
    const int ahead = first + 2 * kRows < head.keys ? first + 2 * kRows : first;
    Vec q[kRows];
    Vec k[kRows];
    HW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      q[i] = splat(readers(0, first + i));
      k[i] = splat(readers(1, first + i));
    }
    for (int col = 0; col < values; col += kLanes) {
      Vec q_sum = load(by_q + col);
      Vec k_sum = load(by_k + col);
      HW_UNROLL
      for (int i = 0; i < kRows; ++i) {
        __builtin_prefetch(state[ahead + i] + col);
        const Vec row = load(state[first + i] + col);
        q_sum = fma(q[i], row, q_sum);
        k_sum = fma(k[i], row, k_sum);
      }
      store(by_q + col, q_sum);
      store(by_k + col, k_sum);
    }
  }
}

void write_pass(const Head& head, Matrix gamma, const float* k, const float* u, Matrix from, Matrix to) {
  const int values = head.values;
  for (int row = 0; row < head.keys; ++row) {
    const Vec whole = splat(gamma(0, row));
    const Vec rest = splat(gamma(1, row));
    const Vec key = splat(k[row]);
    for (int col = 0; col < values; col += kLanes) {
      const Vec old = load(from[row] + col);
      store(to[row] + col, fma(whole, old, fma(rest, old, key * load(u + col))));
    }
  }
}

}  // namespace

void take_steps(const Head& head, const Span& span, Matrix from, Matrix to, const ForwardScratch& scratch) {
  const Chunk& chunk = scratch.chunk;
  head.read_tokens(span, chunk);
  for (int token = 0; token < span.length; ++token, from = to) {
    float* o = scratch.reads[token];
    float* u = chunk.u[token];
    const float q_dot_k = decay_token(head, chunk, token);
    read_pass(head, chunk.readers, from, o, u);
    for (int col = 0; col < head.values; col += kLanes) {
      const Vec beta = load_beta(chunk, head.problem.beta_per_channel, token, col);
      const Vec update = beta * (load(chunk.v[token] + col) - load(u + col));
      store(u + col, update);
      store(o + col, head.problem.scale * fma(q_dot_k, update, load(o + col)));
    }
    write_pass(head, chunk.gamma, chunk.k[token], u, from, to);
  }
}

}  // namespace headwater::delta::cpu::HW_ISA
