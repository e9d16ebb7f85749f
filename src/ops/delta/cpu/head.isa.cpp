#include "ops/delta/cpu/head.h"

#include "cpu/copy.h"
#include "cpu/math.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

float dot(const float* x, const float* y, int size) {
  Vec total{};
  for (int col = 0; col < size; col += kLanes) total = fma(load(x + col), load(y + col), total);
  return sum(total);
}

// y = factor * x, with factor = 1 / sqrt(x.x + epsilon)
void normalise(Matrix x, int rows, int cols, float* factors) {
  for (int row = 0; row < rows; ++row) {
    factors[row] = 1.0F / __builtin_sqrtf(dot(x[row], x[row], cols) + kL2NormEpsilon);
  }
  for (int row = 0; row < rows; ++row) {
    const Vec factor = splat(factors[row]);
    for (int col = 0; col < cols; col += kLanes) store(x[row] + col, factor * load(x[row] + col));
  }
}

// dx = factor * (dy - (y.dy) y)
void normalise_backward(Matrix y, Matrix gradient, int rows, int cols, const float* factors) {
  for (int row = 0; row < rows; ++row) {
    const float along = dot(y[row], gradient[row], cols);
    for (int col = 0; col < cols; col += kLanes) {
      store(gradient[row] + col, factors[row] * fma(-along, load(y[row] + col), load(gradient[row] + col)));
    }
  }
}

float beta_range(const Problem& problem) {
  return problem.beta_activation == BetaActivation::kDoubleSigmoid ? 2.0F : 1.0F;
}

}  // namespace

Head::Head(const Problem& call, std::int64_t sequence_index, int value_head)
    : problem(call),
      sequence(sequence_index),
      index(value_head),
      tokens(call.sequences.span(sequence_index)),
      keys(padded(call.key_dim)),
      values(padded(call.value_dim)),
      gate(call.gate, value_head, 0, call.key_dim) {}

void Head::read_state(const View& view, Matrix state) const {
  const int rows = view ? problem.key_dim : 0;
  if (view) read(state_rows(view, sequence, index, problem.key_dim, problem.value_dim), state);
  clear(state.from(rows), keys - rows, values);
}

void Head::write_state(Matrix state, const View& view) const {
  if (view) write(state, state_rows(view, sequence, index, problem.key_dim, problem.value_dim));
}

Matrix Head::borrow_state(const View& view) const {
  if (!view || view.stride[3] != 1 || keys != problem.key_dim || values != problem.value_dim) return {};
  return {view.at<float>(sequence, index, 0), view.stride[2]};
}

void Head::read_tokens(const Span& span, const Chunk& chunk) const {
  const int rows = static_cast<int>(span.length);
  read(token_rows(problem.q, span, problem.key_head(index), problem.key_dim), chunk.q);
  read(token_rows(problem.k, span, problem.key_head(index), problem.key_dim), chunk.k);
  if (problem.qk_l2norm) {
    normalise(chunk.q, rows, keys, chunk.norms[0]);
    normalise(chunk.k, rows, keys, chunk.norms[1]);
  }

  read(key_rows(problem.g, span), chunk.decay);
  gate.apply(chunk.decay, rows);
  read(value_rows(problem.v, span), chunk.v);

  const Slice beta = problem.beta_per_channel ? value_rows(problem.beta, span) : scalars(problem.beta, span);
  read(beta, chunk.beta);
  if (problem.beta_activation == BetaActivation::kNone) return;
  for (int row = 0; row < beta.rows; ++row) {
    for (int col = 0; col < beta.cols; col += kLanes) {
      store(chunk.beta[row] + col, beta_range(problem) * sigmoid(load(chunk.beta[row] + col)));
    }
  }
}

void Head::prefetch_tokens(const Span& span) const {
  upcoming.add(token_rows(problem.q, span, problem.key_head(index), problem.key_dim));
  upcoming.add(token_rows(problem.k, span, problem.key_head(index), problem.key_dim));
  upcoming.add(key_rows(problem.g, span));
  upcoming.add(value_rows(problem.v, span));
}

void Head::prefetch_gradients(const Span& span, const Backward& gradients) const {
  upcoming.add(key_rows(gradients.dq, span));
  upcoming.add(key_rows(gradients.dk, span));
  upcoming.add(key_rows(gradients.dg, span));
  upcoming.add(value_rows(gradients.dv, span));
  if (problem.gate.form != GateForm::kNone) upcoming.add(key_rows(problem.g, span));
}

void Head::write_gradients(const Span& span, const Chunk& chunk, const BackwardScratch& scratch,
                           Matrix d_beta, const Backward& gradients, HeadSums sums) const {
  const int rows = static_cast<int>(span.length);
  if (problem.qk_l2norm) {
    normalise_backward(chunk.q, scratch.dq, rows, keys, chunk.norms[0]);
    normalise_backward(chunk.k, scratch.dk, rows, keys, chunk.norms[1]);
  }
  write(scratch.dq, key_rows(gradients.dq, span));
  write(scratch.dk, key_rows(gradients.dk, span));

  if (problem.gate.form != GateForm::kNone) {
    read(key_rows(problem.g, span), scratch.raw_gate);
    gate.backward(scratch.raw_gate, scratch.dg, rows, sums);
  }
  write(scratch.dg, key_rows(gradients.dg, span));
  write(scratch.dv, value_rows(gradients.dv, span));

  if (problem.beta_activation != BetaActivation::kNone) {
    float raw[kChunk];
    read(scalars(problem.beta, span), {raw, 0});
    for (int col = 0; col < kChunk; col += kLanes) {
      store(d_beta[0] + col, load(d_beta[0] + col) * beta_range(problem) * sigmoid_slope(load(raw + col)));
    }
  }
  write(d_beta, scalars(gradients.dbeta, span));
}

}  // namespace headwater::delta::cpu::HW_ISA
