// Attention over one sequence and its gradients, in double precision and one weight at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "headwater/attention.h"
#include "ops/attention/dropout.h"

namespace headwater::testing {

struct AttentionShape {
  std::int64_t queries, keys, heads, key_heads, key_dim, value_dim;
};

// Tensors are dense, with a batch of 1. The options' own slopes and dropout are left unset.
struct AttentionCase {
  AttentionShape shape;
  AttentionOptions options;
  std::vector<float> q, k, v, d_o, d_lse;
  std::vector<float> slopes;    // may be empty
  std::uint32_t threshold = 0;  // dropout's, out of 2^16
  std::array<std::int64_t, 2> dropout_state{0x123456789abc, 44};
};

template <typename Number>
struct AttentionResults {
  std::vector<Number> o, lse, probabilities, dq, dk, dv;

  AttentionResults(const AttentionCase& call, Number fill)
      : o(call.d_o.size(), fill),
        lse(call.d_lse.size(), fill),
        probabilities(lse.size() * call.shape.keys, fill),
        dq(call.q.size(), fill),
        dk(call.k.size(), fill),
        dv(call.v.size(), fill) {}

  bool operator==(const AttentionResults&) const = default;
};

inline double exact_dot(const auto* x, const auto* y, std::int64_t size) {
  double total = 0;
  for (std::int64_t i = 0; i < size; ++i) total += static_cast<double>(x[i]) * y[i];
  return total;
}

inline void add_multiple(double* to, double factor, const float* x, std::int64_t size) {
  for (std::int64_t i = 0; i < size; ++i) to[i] += factor * x[i];
}

// What one query of one head gives.
inline void define_row(const AttentionCase& call, int query, int head, AttentionResults<double>& results) {
  const auto [queries, keys, heads, key_heads, key_dim, value_dim] = call.shape;
  const AttentionOptions& options = call.options;
  const std::int64_t row = query * heads + head;
  const std::int64_t diagonal = query + keys - queries;
  const std::int64_t right = options.causal ? 0 : options.window.right.value_or(keys + queries);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(key_dim)));
  auto state = call.dropout_state;
  const attention::DropoutBits bits({.state = {state.data(), DType::kInt64, {1}}}, head);

  struct Term {
    std::int64_t key, key_row;
    double score, slope, gain;  // the slope is the score's, against q . k
  };
  std::vector<Term> terms;
  double peak = -INFINITY;
  for (int key = 0; key < keys; ++key) {
    if (key < diagonal - options.window.left.value_or(keys) || key > diagonal + right) continue;
    const std::int64_t key_row = key * key_heads + head / (heads / key_heads);
    double score = scale * exact_dot(&call.q[row * key_dim], &call.k[key_row * key_dim], key_dim);
    double slope = scale;
    if (options.softcap) {
      slope /= std::pow(std::cosh(score / *options.softcap), 2);
      score = *options.softcap * std::tanh(score / *options.softcap);
    }
    if (!call.slopes.empty()) score -= call.slopes[head] * std::abs(static_cast<double>(diagonal - key));
    const bool kept = bits.at(query, key) >= call.threshold;
    terms.push_back({key, key_row, score, slope, kept ? 1 / (1 - call.threshold * 0x1p-16) : 0});
    peak = std::max(peak, score);
  }

  double total = 0;
  for (const Term& term : terms) total += std::exp(term.score - peak);
  results.lse[row] = peak + std::log(total);
  double* const o = &results.o[row * value_dim];
  for (const Term& term : terms) {
    const double weight = std::exp(term.score - peak) / total;
    results.probabilities[row * keys + term.key] = term.gain > 0 ? weight : -weight;
    add_multiple(o, term.gain * weight, &call.v[term.key_row * value_dim], value_dim);
  }

  const float* const d_o = &call.d_o[row * value_dim];
  const double delta = exact_dot(d_o, o, value_dim) - call.d_lse[row];
  for (const Term& term : terms) {
    const double weight = std::exp(term.score - peak) / total;
    const double d_weight = term.gain * exact_dot(d_o, &call.v[term.key_row * value_dim], value_dim);
    const double d_product = term.slope * weight * (d_weight - delta);
    add_multiple(&results.dq[row * key_dim], d_product, &call.k[term.key_row * key_dim], key_dim);
    add_multiple(&results.dk[term.key_row * key_dim], d_product, &call.q[row * key_dim], key_dim);
    add_multiple(&results.dv[term.key_row * value_dim], term.gain * weight, d_o, value_dim);
  }
}

inline AttentionResults<double> define(const AttentionCase& call) {
  AttentionResults<double> results(call, 0);
  for (int query = 0; query < call.shape.queries; ++query) {
    for (int head = 0; head < call.shape.heads; ++head) define_row(call, query, head, results);
  }
  return results;
}

}  // namespace headwater::testing
