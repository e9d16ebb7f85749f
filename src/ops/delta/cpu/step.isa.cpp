#include "ops/delta/cpu/step.h"

#include "cpu/copy.h"
#include "cpu/math.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Puts e in `gamma`, and what q and a read the old state with in the first two rows of `readers`.
void decay_token(const Head& head, const Chunk chunk, int token) {
  const Rule rule = head.problem.rule;
  SplitExp e = rule == Rule::kGatedDelta ? split_exp(splat(chunk.decay(0, token))) : SplitExp{};
  for (int col = 0; col < head.keys; col += kLanes) {
    if (rule != Rule::kGatedDelta) e = split_exp(load(chunk.decay[token] + col));
    const Vec a = load(chunk.keys.a[token] + col);
    store(chunk.gamma[0] + col, e.whole);
    store(chunk.gamma[1] + col, e.rest);
    store(chunk.readers[0] + col, (e.whole + e.rest) * load(chunk.keys.q[token] + col));
    store(chunk.readers[1] + col, rule == Rule::kDplr ? a : (e.whole + e.rest) * a);
  }
}

// The state comes from main memory, so it is read in the order in which it is stored.
void read_pass(const Head& head, Matrix readers, Matrix state, float* by_q, float* by_a) {
  constexpr int kRows = 4;
  const int values = head.values;
  clear({by_q, 0}, 1, values);
  clear({by_a, 0}, 1, values);
  for (int first = 0; first < head.keys; first += kRows) {
    const int ahead = first + 2 * kRows < head.keys ? first + 2 * kRows : first;
    Vec q[kRows];
    Vec a[kRows];
    HW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      q[i] = splat(readers(0, first + i));
      a[i] = splat(readers(1, first + i));
    }
    for (int col = 0; col < values; col += kLanes) {
      Vec q_sum = load(by_q + col);
      Vec a_sum = load(by_a + col);
      HW_UNROLL
      for (int i = 0; i < kRows; ++i) {
        __builtin_prefetch(state[ahead + i] + col);
        const Vec row = load(state[first + i] + col);
        q_sum = fma(q[i], row, q_sum);
        a_sum = fma(a[i], row, a_sum);
      }
      store(by_q + col, q_sum);
      store(by_a + col, a_sum);
    }
  }
}

// The state is in cache by now, so memory is free to bring the next one.
template <bool kDplr>
void write_pass(const Head& head, const Chunk& chunk, int token, const StepStates states) {
  const int values = head.values;
  const float* u = chunk.u[token];
  const float* v = chunk.v[token];
  for (int row = 0; row < head.keys; ++row) {
    const Vec whole = splat(chunk.gamma(0, row));
    const Vec rest = splat(chunk.gamma(1, row));
    const Vec b = splat(chunk.keys.b(token, row));
    const Vec k = splat(chunk.keys.k(token, row));
    for (int line = 0; line < values; line += kMaxLanes) {
      __builtin_prefetch(states.next[row] + line, 0, 2);
      HW_UNROLL
      for (int lane = 0; lane < kMaxLanes; lane += kLanes) {
        const Vec old = load(states.from[row] + line + lane);
        Vec update = b * load(u + line + lane);
        if constexpr (kDplr) update = fma(k, load(v + line + lane), update);
        store(states.to[row] + line + lane, fma(whole, old, fma(rest, old, update)));
      }
    }
  }
}

template <bool kDplr>
void take_step(const Head& head, const Chunk& chunk, int token, const StepStates& states, float* o) {
  float* u = chunk.u[token];
  decay_token(head, chunk, token);
  read_pass(head, chunk.readers, states.from, o, u);

  const float q_dot_b = dot(chunk.keys.q[token], chunk.keys.b[token], head.keys);
  const float q_dot_k = kDplr ? dot(chunk.keys.q[token], chunk.keys.k[token], head.keys) : 0.0F;
  for (int col = 0; col < head.values; col += kLanes) {
    const Vec v = load(chunk.v[token] + col);
    Vec total = load(o + col);
    if constexpr (kDplr) {
      total = fma(q_dot_k, v, total);
    } else {
      store(u + col, load_beta(chunk, head.problem.beta_per_channel, token, col) * (v - load(u + col)));
    }
    store(o + col, head.problem.scale * fma(q_dot_b, load(u + col), total));
  }
  write_pass<kDplr>(head, chunk, token, states);
}

}  // namespace

void take_steps(const Head& head, const Span& span, StepStates states, const ForwardScratch& scratch) {
  const auto step = head.problem.rule == Rule::kDplr ? take_step<true> : take_step<false>;
  head.read_values(span, scratch.chunk);
  for (int token = 0; token < span.length; ++token, states.from = states.to) {
    step(head, scratch.chunk, token, states, scratch.o[token]);
  }
}

}  // namespace headwater::delta::cpu::HW_ISA
