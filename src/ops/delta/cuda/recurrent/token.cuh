// A token as the scans read it: in shared memory, in fp32, with every activation applied.
#pragma once

#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/decay.cuh"
#include "cuda/fetch.cuh"
#include "cuda/lanes.cuh"
#include "ops/delta/cuda/recurrent/rule.h"
#include "ops/delta/cuda/recurrent/scan.cuh"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {

// A lane's share of one token in memory: every 32nd key of a head, or value of the block's slice.
template <int kKeys>
struct TokenSource {
  static constexpr int kKeysPerLane = kKeys / kWarpSize;
  static constexpr int kValuesPerLane = kBlockValues / kWarpSize;

  const Problem& p;
  const Place& place;
  std::int64_t batch;
  std::int64_t token;

  HW_DEVICE Fetched<kKeysPerLane> keys(const View& view, int head) const {
    return {view, view.offset(batch, token, head, lane_id()), kWarpSize * view.stride[3],
            view ? ceil_div(p.key_dim - lane_id(), kWarpSize) : 0};
  }

  HW_DEVICE Fetched<kValuesPerLane> values(const View& view) const {
    const int first = place.slice_begin + lane_id();
    return {view, view.offset(batch, token, place.head, first), kWarpSize * view.stride[3],
            ceil_div(place.slice_end - first, kWarpSize)};
  }
};

// What every rule has. Keys past the head size have q = k = 0, and values past the slice have v = 0.
template <int kKeys>
struct TokenBase {
  alignas(16) float q[kKeys];  // with the scale
  alignas(16) float k[kKeys];
  alignas(16) Decay decay[kKeys];
  alignas(16) float v[kBlockValues];  // or o's gradient
};

// Each rule's token has `prepare`, which is the work of one warp, and two vectors of keys: the state is
// read along `reader` to give u, and u is written along `writer`.
template <Rule kRule, int kKeys>
struct Token;

template <int kKeys>
struct Token<Rule::kKda, kKeys> : TokenBase<kKeys> {
  alignas(16) float beta[kBlockValues];
  TokenScalars scalars;
  float q_dot_k;

  HW_DEVICE const float* reader() const { return this->k; }
  HW_DEVICE const float* writer() const { return this->k; }

  HW_DEVICE void prepare(const Problem& p, const View& values, const TokenSource<kKeys>& source) {
    const int lane = lane_id();
    const int head = source.place.head;
    const auto fetched_q = source.keys(p.q, p.key_head(head));
    const auto fetched_k = source.keys(p.k, p.key_head(head));
    const auto fetched_g = source.keys(p.g, head);
    const auto fetched_bias = source.keys(p.gate.dt_bias, head);
    const auto fetched_v = source.values(values);
    const auto fetched_beta = source.values(p.beta);
    const float rate = GateChannel::load_rate(p.gate, head);

    const auto raw_q = fetched_q.floats();
    const auto raw_k = fetched_k.floats();
    const float q_factor = p.qk_l2norm ? inverse_norm(raw_q) : 1.0F;
    const float k_factor = p.qk_l2norm ? inverse_norm(raw_k) : 1.0F;
    float dot = 0.0F;
#pragma unroll
    for (int i = 0; i < source.kKeysPerLane; ++i) {
      const float query = raw_q[i] * q_factor * p.scale;
      const float key = raw_k[i] * k_factor;
      this->q[i * kWarpSize + lane] = query;
      this->k[i * kWarpSize + lane] = key;
      dot = fmaf(query, key, dot);
    }
    dot = sum_lanes(dot);

    const auto raw_g = fetched_g.floats();
    const auto bias = fetched_bias.floats();
#pragma unroll
    for (int i = 0; i < source.kKeysPerLane; ++i) {
      const float g = GateChannel{rate, bias[i]}.log_decay(p.gate.form, p.gate.lower_bound, raw_g[i]);
      this->decay[i * kWarpSize + lane] = Decay::of(g);
    }

    const auto raw_v = fetched_v.floats();
    const auto raw_beta = fetched_beta.floats();
#pragma unroll
    for (int i = 0; i < source.kValuesPerLane; ++i) {
      this->v[i * kWarpSize + lane] = raw_v[i];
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

template <int kKeys>
struct Token<Rule::kDplr, kKeys> : TokenBase<kKeys> {
  alignas(16) float a[kKeys];
  alignas(16) float b[kKeys];

  HW_DEVICE const float* reader() const { return a; }
  HW_DEVICE const float* writer() const { return b; }

  HW_DEVICE void prepare(const Problem& p, const View& values, const TokenSource<kKeys>& source) {
    const int lane = lane_id();
    const int head = source.place.head;
    const auto fetched_q = source.keys(p.q, head);
    const auto fetched_k = source.keys(p.k, head);
    const auto fetched_a = source.keys(p.a, head);
    const auto fetched_b = source.keys(p.b, head);
    const auto fetched_g = source.keys(p.g, head);
    const auto fetched_v = source.values(values);

    const auto raw_q = fetched_q.floats();
    const auto raw_k = fetched_k.floats();
    const auto raw_a = fetched_a.floats();
    const auto raw_b = fetched_b.floats();
    const auto g = fetched_g.floats();
#pragma unroll
    for (int i = 0; i < source.kKeysPerLane; ++i) {
      const int key = i * kWarpSize + lane;
      const LowRank low_rank = LowRank::of(p.key_rate, raw_a[i], raw_b[i]);
      this->q[key] = raw_q[i] * p.scale;
      this->k[key] = raw_k[i];
      this->decay[key] = Decay::of(g[i]);
      a[key] = low_rank.a;
      b[key] = low_rank.b;
    }

    const auto raw_v = fetched_v.floats();
#pragma unroll
    for (int i = 0; i < source.kValuesPerLane; ++i) this->v[i * kWarpSize + lane] = raw_v[i];
  }
};

// The tokens that are staged between two barriers.
template <Rule kRule, int kKeys>
struct Stage {
  // A kernel may declare 48 KB of shared memory.
  static constexpr int kTokens = 8 * sizeof(Token<kRule, kKeys>) <= (48 << 10) ? 8 : 4;
  static_assert(chunk_size(kRule) % kTokens == 0);

  Token<kRule, kKeys> tokens[kTokens];

  // The warps of a block prepare the tokens from `position` on, up to the end of the stage or of the
  // sequence. Returns how many there are. No warp may still be reading the last stage.
  HW_DEVICE int fill(const Problem& p, const View& values, const Place& place, const Span& span,
                     std::int64_t position) {
    const int count = span.length - position < kTokens ? static_cast<int>(span.length - position) : kTokens;
#pragma unroll 1
    for (int t = warp_id(); t < count; t += kScanWarps) {
      tokens[t].prepare(p, values, {p, place, span.batch, span.begin + position + t});
    }
    __syncthreads();
    return count;
  }
};

}  // namespace headwater::delta::cuda::recurrent
