// The delta-rule family token by token in float64, for one sequence with dense tensors. Gradients come from
// central differences, so they share no derivation with the kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace headwater::testing {

using Values = std::vector<double>;

// RWKV-7 is in the form that takes kk and the rate, as a and b.
enum class Op : std::uint8_t { kKda, kGatedDelta, kDplr, kRwkv7 };

inline bool has_beta(Op op) { return op == Op::kKda || op == Op::kGatedDelta; }

struct DeltaShape {
  std::int64_t tokens, key_heads, heads, keys, values;
};

struct DeltaCase {
  Op op;
  DeltaShape shape;
  bool fused = false;  // the L2 norm, the softplus gate and beta's sigmoid
  bool reverse = false;
  Values q, k, v, g, beta, a, b, state, a_log, dt_bias;
  Values d_o, d_state;

  std::int64_t gate_dim() const { return op == Op::kGatedDelta ? 1 : shape.keys; }
};

struct DeltaResults {
  Values o, state;
};

inline double dot(const Values& x, const Values& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

inline Values key_vector(const DeltaCase& call, const Values& all, std::int64_t token, std::int64_t head) {
  const DeltaShape& shape = call.shape;
  const std::int64_t row = token * shape.key_heads + head / (shape.heads / shape.key_heads);
  Values x(all.begin() + row * shape.keys, all.begin() + (row + 1) * shape.keys);
  const double norm = call.fused ? std::sqrt(dot(x, x) + 1e-6) : 1.0;
  for (double& element : x) element /= norm;
  return x;
}

// One head's state, with the three things that the rules do to it.
struct State {
  double* data;
  std::int64_t keys, values;

  Values read(const Values& key) const {
    Values value(values);
    for (std::int64_t i = 0; i < keys; ++i) {
      for (std::int64_t j = 0; j < values; ++j) value[j] += key[i] * data[i * values + j];
    }
    return value;
  }

  void write(const Values& key, const Values& value) const {
    for (std::int64_t i = 0; i < keys; ++i) {
      for (std::int64_t j = 0; j < values; ++j) data[i * values + j] += key[i] * value[j];
    }
  }

  void decay(const DeltaCase& call, std::int64_t token, std::int64_t head) const {
    const std::int64_t dim = call.gate_dim();
    for (std::int64_t i = 0; i < keys; ++i) {
      double g = call.g[(token * call.shape.heads + head) * dim + i % dim];
      if (call.fused)
        g = -std::exp(call.a_log[head]) * std::log1p(std::exp(g + call.dt_bias[head * dim + i % dim]));
      const double factor = std::exp(g);
      for (std::int64_t j = 0; j < values; ++j) data[i * values + j] *= factor;
    }
  }
};

inline void take_token(const DeltaCase& call, State state, std::int64_t token, std::int64_t head) {
  const std::int64_t row = token * call.shape.heads + head;
  const Values k = key_vector(call, call.k, token, head);
  Values v(call.v.begin() + row * state.values, call.v.begin() + (row + 1) * state.values);
  if (has_beta(call.op)) {
    const double beta = call.fused ? 1 / (1 + std::exp(-call.beta[row])) : call.beta[row];
    state.decay(call, token, head);
    const Values recalled = state.read(k);
    for (std::int64_t j = 0; j < state.values; ++j) v[j] = beta * (v[j] - recalled[j]);
  } else {
    Values a = key_vector(call, call.a, token, head);
    Values b = key_vector(call, call.b, token, head);
    for (std::int64_t i = 0; i < state.keys && call.op == Op::kRwkv7; ++i) {
      b[i] *= a[i];
      a[i] = -a[i];
    }
    const Values u = state.read(a);
    state.decay(call, token, head);
    state.write(b, u);
  }
  state.write(k, v);
}

inline DeltaResults define(const DeltaCase& call) {
  const auto [tokens, key_heads, heads, keys, values] = call.shape;
  const double scale = call.op == Op::kRwkv7 ? 1.0 : 1 / std::sqrt(keys);
  DeltaResults results{Values(call.v.size()), call.state};
  for (std::int64_t head = 0; head < heads; ++head) {
    const State state{&results.state[head * keys * values], keys, values};
    for (std::int64_t step = 0; step < tokens; ++step) {
      const std::int64_t token = call.reverse ? tokens - 1 - step : step;
      take_token(call, state, token, head);
      const Values o = state.read(key_vector(call, call.q, token, head));
      for (std::int64_t j = 0; j < values; ++j) results.o[(token * heads + head) * values + j] = scale * o[j];
    }
  }
  return results;
}

// The derivative of <o, d_o> + <state, d_state> by one element of one input.
inline double derivative(DeltaCase call, Values DeltaCase::*input, std::size_t index) {
  constexpr double kStep = 1e-6;
  const double centre = (call.*input)[index];
  const auto loss = [&](double x) {
    (call.*input)[index] = x;
    const DeltaResults results = define(call);
    return dot(results.o, call.d_o) + dot(results.state, call.d_state);
  };
  return (loss(centre + kStep) - loss(centre - kStep)) / (2 * kStep);
}

}  // namespace headwater::testing
