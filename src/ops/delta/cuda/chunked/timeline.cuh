// Sums along time, and the gate, for fragments whose rows are key channels and whose columns are in
// TokenOrder.
#pragma once

#include "cuda/lanes.cuh"
#include "ops/delta/cuda/chunked/block.cuh"

namespace headwater::delta::cuda::chunked {

HW_DEVICE float sum_over_row(float x) { return sum_lanes<4>(x); }

// Replaces each token by `carry` plus the sum up to it, or in reverse from it on. Returns that sum of all 16.
template <bool kReverse>
HW_DEVICE PerRow running_sum(Fragment& a, PerRow carry = {}) {
  const int place = kReverse ? 3 - lane_id() % 4 : lane_id() % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const auto at = [&](int step) -> float& { return a[Fragment::element(r, kReverse ? 3 - step : step)]; };
#pragma unroll
    for (int step = 1; step < 4; ++step) at(step) += at(step - 1);
    const float neighbour = __shfl_xor_sync(kAllLanes, at(3), 1);
    const float pair = at(3) + neighbour;
    const float other_pair = __shfl_xor_sync(kAllLanes, pair, 2);
    const float before = carry.x[r] + (place & 1 ? neighbour : 0.0F) + (place & 2 ? other_pair : 0.0F);
#pragma unroll
    for (int step = 0; step < 4; ++step) at(step) += before;
    carry.x[r] += pair + other_pair;
  }
  return carry;
}

// The gate of one warp's 16 channels over a block.
class BlockGate {
 public:
  struct Slopes {
    Fragment raw, a_log;
  };

  HW_DEVICE BlockGate(const GradientParams& params, const BlockJob& job, const BlockTiles& block,
                      ChannelTiles& tiles, int first_channel)
      : params_(params), job_(job), block_(block), tiles_(tiles), first_channel_(first_channel) {}

  // Each token's own log decay, in bits. Tokens past the end have none, and no slopes.
  HW_DEVICE Fragment log_decays(int chunk, Slopes& slopes) const {
    const int channel = first_channel_ + Fragment::row(0);
    const ChannelGate channels[] = {block_.gate.channels[channel], block_.gate.channels[channel + 8]};
    Fragment g = read(chunk);
    with_gate_form(params_.problem.gate.form, [&](GateForm form) {
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) {
        const Decay decay = channels[Fragment::row_slot(i)](form, g[i]);
        g[i] = decay.bits;
        slopes.raw[i] = decay.slope.raw;
        slopes.a_log[i] = decay.slope.a_log;
      }
    });
    const int length = static_cast<int>(job_.tokens.length) - kChunk * chunk;
    if (length < kChunk) {
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) {
        if (token_of(i) >= length) g[i] = slopes.raw[i] = slopes.a_log[i] = 0.0F;
      }
    }
    return g;
  }

  // The raw gate's gradient replaces it in its tile.
  HW_DEVICE void differentiate(int chunk, const Fragment& d_log_decay, const Slopes& slopes) {
    const Fragment d_raw = d_log_decay * slopes.raw;
    write(d_raw, chunk);
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      d_bias_.x[Fragment::row_slot(i)] += d_raw[i];
      d_a_log_.x[Fragment::row_slot(i)] += d_log_decay[i] * slopes.a_log[i];
    }
  }

  // This block's part of the parameters' gradients.
  HW_DEVICE void write_sums() const {
    const GateSums& sums = params_.gate_sums;
    if (sums.a_log == nullptr) return;
    const int channel = first_channel_ + fresh_thread_id() % kWarpSize / 4;
    const std::int64_t first = (job_.number * sums.heads + job_.head) * sums.dim + channel;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float a_log = sum_over_row(d_a_log_.x[r]);
      const float bias = sum_over_row(d_bias_.x[r]);
      if (lane_id() % 4 == 0 && channel + 8 * r < sums.dim) {
        sums.a_log[first + 8 * r] = a_log;
        sums.dt_bias[first + 8 * r] = bias;
      }
    }
  }

 private:
  HW_DEVICE float& wide(int chunk, int i) const {
    return (&tiles_.wide_g.at(Fragment::column(i), Fragment::row(i)))[chunk * kChunk * kFragmentSize];
  }

  HW_DEVICE Fragment read(int chunk) const {
    const DType dtype = params_.g.view.dtype;
    if (dtype == DType::kFloat32) return generate([&](int i) { return wide(chunk, i); });
    const Left raw = load_transposed<Left>(tiles_.g, kChunk * chunk);
    return dtype == DType::kBFloat16 ? widen<bf16>(raw) : widen<fp16>(raw);
  }

  HW_DEVICE void write(const Fragment& g, int chunk) const {
    const DType dtype = params_.g.view.dtype;
    if (dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) wide(chunk, i) = g[i];
    } else {
      store_transposed(dtype == DType::kBFloat16 ? narrow<bf16>(g) : narrow<fp16>(g), tiles_.g,
                       kChunk * chunk);
    }
  }

  const GradientParams& params_;
  const BlockJob& job_;
  const BlockTiles& block_;
  ChannelTiles& tiles_;
  const int first_channel_;
  PerRow d_a_log_, d_bias_;
};

}  // namespace headwater::delta::cuda::chunked
