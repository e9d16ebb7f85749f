// A token as the scans read it: in shared memory, in fp32, with every activation applied.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "cuda/lanes.cuh"
#include "ops/delta/cuda/recurrent/scan.cuh"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {

inline constexpr int kStage = 8;  // the tokens staged between two barriers
static_assert(kChunk % kStage == 0);

// exp(g) as a sum of two terms. Rounded to one float, a decay near 1 would be off by up to 1e-7, the same way
// at every step, and a slow channel would drift. So near 1 the terms are 1 and expm1(g).
struct Decay {
  float whole;
  float rest;

  static HW_DEVICE Decay of(float g) {
    if (!(fabsf(g) < 0.25F)) return {0.0F, exp2_fast(kLog2E * g)};
    float series = 1.0F / 720;
    series = fmaf(series, g, 1.0F / 120);
    series = fmaf(series, g, 1.0F / 24);
    series = fmaf(series, g, 1.0F / 6);
    series = fmaf(series, g, 1.0F / 2);
    return {1.0F, fmaf(series * g, g, g)};
  }

  HW_DEVICE float times(float x) const { return fmaf(x, rest, x * whole); }
};

// Keys past the head size have q = k = 0, and values past the slice have v = 0.
template <int kKeys>
struct Token {
  alignas(16) float q[kKeys];  // with the scale
  alignas(16) float k[kKeys];
  alignas(16) Decay decay[kKeys];
  alignas(16) float v[kBlockValues];  // or o's gradient
  alignas(16) float beta[kBlockValues];
  TokenScalars scalars;
  float q_dot_k;

  // The work of one warp.
  HW_DEVICE void prepare(const Problem& p, const View& values, const Place& place, std::int64_t batch,
                         std::int64_t token) {
    constexpr int kKeysPerLane = kKeys / kWarpSize;
    constexpr int kValuesPerLane = kBlockValues / kWarpSize;
    const int lane = lane_id();
    const auto fetch_keys = [&](const View& view, int head) {
      return Fetched<kKeysPerLane>(view, view.offset(batch, token, head, lane), kWarpSize * view.stride[3],
                                   view ? ceil_div(p.key_dim - lane, kWarpSize) : 0);
    };
    const auto fetch_values = [&](const View& view) {
      const int first = place.slice_begin + lane;
      return Fetched<kValuesPerLane>(view, view.offset(batch, token, place.head, first),
                                     kWarpSize * view.stride[3],
                                     ceil_div(place.slice_end - first, kWarpSize));
    };
    const auto fetched_q = fetch_keys(p.q, p.key_head(place.head));
    const auto fetched_k = fetch_keys(p.k, p.key_head(place.head));
    const auto fetched_g = fetch_keys(p.g, place.head);
    const auto fetched_bias = fetch_keys(p.gate.dt_bias, place.head);
    const auto fetched_v = fetch_values(values);
    const auto fetched_beta = fetch_values(p.beta);
    const float rate = GateChannel::load_rate(p.gate, place.head);

    const auto raw_q = fetched_q.floats();
    const auto raw_k = fetched_k.floats();
    const float q_factor = p.qk_l2norm ? inverse_norm(raw_q) : 1.0F;
    const float k_factor = p.qk_l2norm ? inverse_norm(raw_k) : 1.0F;
    float dot = 0.0F;
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const float query = raw_q[i] * q_factor * p.scale;
      const float key = raw_k[i] * k_factor;
      q[i * kWarpSize + lane] = query;
      k[i * kWarpSize + lane] = key;
      dot = fmaf(query, key, dot);
    }
    dot = sum_lanes(dot);

    const auto raw_g = fetched_g.floats();
    const auto bias = fetched_bias.floats();
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const float g = GateChannel{rate, bias[i]}.log_decay(p.gate.form, p.gate.lower_bound, raw_g[i]);
      decay[i * kWarpSize + lane] = Decay::of(g);
    }

    const auto raw_v = fetched_v.floats();
    const auto raw_beta = fetched_beta.floats();
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      v[i * kWarpSize + lane] = raw_v[i];
      beta[i * kWarpSize + lane] = activate_beta(raw_beta[i], p.beta_activation);
    }
    if (lane == 0) {
      scalars = {q_factor, k_factor, beta[0]};
      q_dot_k = dot;
    }
  }

 private:
  template <typename Floats>
  static HW_DEVICE float inverse_norm(const Floats& x) {
    float squares = 0.0F;
#pragma unroll
    for (const float element : x) squares = fmaf(element, element, squares);
    return rsqrtf(sum_lanes(squares) + kL2NormEpsilon);
  }
};

// The warps of a block prepare the tokens from `position` on, up to the end of the stage or of the sequence.
// Returns how many there are.
template <int kKeys>
HW_DEVICE int stage_tokens(Token<kKeys> (&tokens)[kStage], const Problem& p, const View& values,
                           const Place& place, const Span& span, std::int64_t position) {
  const int count = span.length - position < kStage ? static_cast<int>(span.length - position) : kStage;
  __syncthreads();  // every warp is done with the last stage
#pragma unroll 1
  for (int t = warp_id(); t < count; t += kScanWarps) {
    tokens[t].prepare(p, values, place, span.batch, span.begin + position + t);
  }
  __syncthreads();
  return count;
}

// Reads the aligned quad that starts at `first` in one go.
template <typename T>
HW_DEVICE std::array<T, kQuad> quad_at(const T& first) {
  struct alignas(16) Quad {
    std::array<T, kQuad> elements;
  };
  const Quad quad = reinterpret_cast<const Quad&>(first);
  return quad.elements;
}

}  // namespace headwater::delta::cuda::recurrent
