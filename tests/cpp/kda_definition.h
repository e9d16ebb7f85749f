// KDA token by token in float64, for one sequence with dense tensors. Gradients come from central
// differences, so they share no derivation with the kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace headwater::testing {

using Values = std::vector<double>;

struct KdaShape {
  std::int64_t tokens, key_heads, heads, keys, values;
};

struct KdaCase {
  KdaShape shape;
  bool fused = false;  // the L2 norm, the softplus gate and beta's sigmoid
  Values q, k, v, g, beta, state, a_log, dt_bias;
  Values d_o, d_state;
};

struct KdaResults {
  Values o, state;
};

inline double dot(const Values& x, const Values& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

inline Values key_vector(const KdaCase& call, const Values& all, std::int64_t token, std::int64_t head) {
  const KdaShape& shape = call.shape;
  const std::int64_t row = token * shape.key_heads + head / (shape.heads / shape.key_heads);
  Values x(all.begin() + row * shape.keys, all.begin() + (row + 1) * shape.keys);
  const double norm = call.fused ? std::sqrt(dot(x, x) + 1e-6) : 1.0;
  for (double& element : x) element /= norm;
  return x;
}

inline KdaResults define(const KdaCase& call) {
  const auto [tokens, key_heads, heads, keys, values] = call.shape;
  KdaResults results{Values(call.v.size()), call.state};
  for (std::int64_t row = 0; row < tokens * heads; ++row) {
    const std::int64_t head = row % heads;
    const Values q = key_vector(call, call.q, row / heads, head);
    const Values k = key_vector(call, call.k, row / heads, head);
    const double beta = call.fused ? 1 / (1 + std::exp(-call.beta[row])) : call.beta[row];
    double* state = &results.state[head * keys * values];

    for (std::int64_t i = 0; i < keys; ++i) {
      double g = call.g[row * keys + i];
      if (call.fused)
        g = -std::exp(call.a_log[head]) * std::log1p(std::exp(g + call.dt_bias[head * keys + i]));
      const double decay = std::exp(g);
      for (std::int64_t j = 0; j < values; ++j) state[i * values + j] *= decay;
    }
    for (std::int64_t j = 0; j < values; ++j) {
      double residual = call.v[row * values + j];
      for (std::int64_t i = 0; i < keys; ++i) residual -= k[i] * state[i * values + j];
      double o = 0.0;
      for (std::int64_t i = 0; i < keys; ++i) {
        state[i * values + j] += beta * k[i] * residual;
        o += q[i] * state[i * values + j];
      }
      results.o[row * values + j] = o / std::sqrt(keys);
    }
  }
  return results;
}

// The derivative of <o, d_o> + <state, d_state> by one element of one input.
inline double derivative(KdaCase call, Values KdaCase::*input, std::size_t index) {
  constexpr double kStep = 1e-6;
  const double centre = (call.*input)[index];
  const auto loss = [&](double x) {
    (call.*input)[index] = x;
    const KdaResults results = define(call);
    return dot(results.o, call.d_o) + dot(results.state, call.d_state);
  };
  return (loss(centre + kStep) - loss(centre - kStep)) / (2 * kStep);
}

}  // namespace headwater::testing
