#include "ops/mesa/cpu/head.h"

#include "cpu/copy.h"
#include "cpu/l2norm.h"
#include "cpu/math.h"

namespace headwater::mesa::cpu::HW_ISA {
namespace {

float beta_range(const Problem& problem) {
  return problem.beta_activation == BetaActivation::kDoubleSigmoid ? 2.0F : 1.0F;
}

void clear_lanes_from(std::int64_t first, float* lanes) {
  for (std::int64_t lane = first; lane < kChunk; ++lane) lanes[lane] = 0.0F;
}

Slice state_of(const Head& head, const View& view, int cols) {
  return state_rows(view, head.task.sequence, head.task.head, head.problem.key_dim, cols);
}

void read_state(const Head& head, const View& view, int cols, Matrix state) {
  const int rows = view ? head.problem.key_dim : 0;
  if (view) read(state_of(head, view, cols), state);
  clear(state.from(rows), head.keys - rows, padded(cols));
}

}  // namespace

void read_padded(const Slice& from, Matrix to) {
  read(from, to);
  clear(to.from(from.rows), kChunk - from.rows, padded(from.cols));
}

Head::Head(const Problem& call, const Task& place)
    : problem(call),
      task(place),
      sequence(call.sequences.span(place.sequence)),
      keys(padded(call.key_dim)),
      values(padded(call.value_dim)),
      gate(call.gate, place.head, 0, kChunk) {
  read(key_rows(problem.lamb, {0, 0, 1}), {lamb, 0});
}

void Head::read_states(const States& views, const StatePair& states) const {
  read_state(*this, views.key_key, problem.key_dim, states.key_key);
  read_state(*this, views.key_value, problem.value_dim, states.key_value);
}

void Head::write_states(const StatePair& states, const States& views) const {
  if (!views.key_key) return;
  write(states.key_key, state_of(*this, views.key_key, problem.key_dim));
  write(states.key_value, state_of(*this, views.key_value, problem.value_dim));
}

void Head::copy_states(const StatePair& from, const StatePair& to) const {
  copy(from.key_key, to.key_key, keys, keys);
  copy(from.key_value, to.key_value, keys, values);
}

void Head::clear_states(const StatePair& states) const {
  clear(states.key_key, keys, keys);
  clear(states.key_value, keys, values);
}

void Head::symmetrise(Matrix a, Matrix spare) const {
  transpose(a, spare, keys, keys);
  for (int row = 0; row < keys; ++row) {
    for (int col = 0; col < keys; col += kLanes) {
      store(a[row] + col, 0.5F * (load(a[row] + col) + load(spare[row] + col)));
    }
  }
}

Tokens Head::read_tokens(const Span& span, const ForwardScratch& scratch) const {
  Tokens tokens{.span = span, .count = static_cast<int>(span.length), .k = scratch.k, .v = scratch.v};
  read_padded(key_rows(problem.k, span), tokens.k);
  read_padded(value_rows(problem.v, span), tokens.v);
  if (problem.qk_l2norm) normalise(tokens.k, tokens.count, keys, tokens.k_factors);

  read(scalars(problem.g, span), {tokens.g, 0});
  gate.apply({tokens.g, 0}, 1);
  clear_lanes_from(tokens.count, tokens.g);

  read(scalars(problem.beta, span), {tokens.beta, 0});
  if (problem.beta_activation != BetaActivation::kNone) {
    for (int col = 0; col < kChunk; col += kLanes) {
      store(tokens.beta + col, beta_range(problem) * sigmoid(load(tokens.beta + col)));
    }
    clear_lanes_from(tokens.count, tokens.beta);
  }
  return tokens;
}

void Head::read_queries(const Span& span, Matrix q, float* factors) const {
  read_padded(key_rows(problem.q, span), q);
  if (problem.qk_l2norm) normalise(q, static_cast<int>(span.length), keys, factors);
}

void Head::prefetch(const Span& span) const {
  upcoming.reset();
  upcoming.add(key_rows(problem.q, span));
  upcoming.add(key_rows(problem.k, span));
  upcoming.add(value_rows(problem.v, span));
}

void Head::report(const Span& span, const Progress& progress, const Forward& results) const {
  if (!results.steps) return;
  for (int i = 0; i < span.length; ++i) {
    *results.steps.at<std::int32_t>(span.batch, span.begin + i, task.head) = progress.steps[i];
    *results.residuals.at<float>(span.batch, span.begin + i, task.head) = progress.residuals[i];
  }
}

void Head::write_dg(const Span& span, float* dg, const View& to, HeadSums sums) const {
  if (problem.gate.form != GateForm::kNone) {
    float raw[kChunk];
    read(scalars(problem.g, span), {raw, 0});
    clear_lanes_from(span.length, dg);
    double d_bias[kChunk] = {};
    gate.backward({raw, 0}, {dg, 0}, 1, {sums.a_log, d_bias});
    for (const double term : d_bias) *sums.dt_bias += term;
  }
  write({dg, 0}, scalars(to, span));
}

void Head::write_dbeta(const Span& span, float* dbeta, const View& to) const {
  if (problem.beta_activation != BetaActivation::kNone) {
    float raw[kChunk];
    read(scalars(problem.beta, span), {raw, 0});
    for (int col = 0; col < kChunk; col += kLanes) {
      store(dbeta + col, load(dbeta + col) * beta_range(problem) * sigmoid_slope(load(raw + col)));
    }
  }
  write({dbeta, 0}, scalars(to, span));
}

}  // namespace headwater::mesa::cpu::HW_ISA
