// Sums along time, and the gate, for fragments whose rows are key channels and whose columns are in
// TokenOrder.
#pragma once

#include "ops/delta/cuda/chunked/block.cuh"

namespace headwater::delta::cuda::chunked {

HW_DEVICE float sum_over_row(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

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
  HW_DEVICE BlockGate(const GradientParams& params, const BlockJob& job, const BlockTiles& block,
                      ChannelTiles& tiles, int first_channel)
      : params_(params),
        job_(job),
        tiles_(tiles),
        channel_(first_channel + Fragment::row(0)),
        gates_{block.gate[channel_], block.gate[channel_ + 8]},
        to_bits_{{channel_ < params.g.dim ? kLog2E : 0.0F, channel_ + 8 < params.g.dim ? kLog2E : 0.0F}} {}

  // Each token's own log decay, in bits. Padding does not decay.
  HW_DEVICE void log_decays(Fragment (&g)[kChunksPerBlock]) const {
    read(g);
    with_gate_form(params_.problem.gate.form, [&](GateForm form) {
#pragma unroll
      for (Fragment& x : g) x = generate([&](int i) { return max_or_nan(bits(form, x, i), kSteepest); });
    });
    clear_padding(g);
  }

  // From the log decays' gradients to the raw gate's, in its tile, and to this block's part of the
  // parameters'.
  HW_DEVICE void differentiate(Fragment (&dg)[kChunksPerBlock]) const {
    Fragment raw[kChunksPerBlock];
    read(raw);
    clear_padding(dg);
    PerRow d_bias, d_a_log;
    with_gate_form(params_.problem.gate.form, [&](GateForm form) {
#pragma unroll
      for (int n = 0; n < kChunksPerBlock * Fragment::kElements; ++n) {
        const int chunk = n / Fragment::kElements, i = n % Fragment::kElements, r = Fragment::row_slot(i);
        // Where the decay underflows, the gradient does too, and the sum that stands for it is only rounding.
        const float d_log_decay = bits(form, raw[chunk], i) <= kSteepest ? 0.0F : dg[chunk][i];
        const GateGradient d =
            gates_[r].gradient(form, params_.problem.gate.lower_bound, raw[chunk][i], d_log_decay);
        dg[chunk][i] = d.raw;
        d_bias.x[r] += d.raw;
        d_a_log.x[r] += d.a_log;
      }
    });
    __syncwarp();  // all have read the raw gate
    write(dg);
    if (params_.gate_sums.a_log != nullptr) write_sums(d_a_log, d_bias);
  }

 private:
  HW_DEVICE float bits(GateForm form, const Fragment& raw, int i) const {
    return to_bits_[i] *
           gates_[Fragment::row_slot(i)].log_decay(form, params_.problem.gate.lower_bound, raw[i]);
  }

  HW_DEVICE void clear_padding(Fragment (&g)[kChunksPerBlock]) const {
    const int length = static_cast<int>(job_.tokens.length);
    if (length == kBlock) return;
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) {
      g[c] = generate([&](int i) { return kChunk * c + token_of(i) < length ? g[c][i] : 0.0F; });
    }
  }

  HW_DEVICE float& wide(int chunk, int i) const {
    return (&tiles_.wide_g.at(Fragment::column(i), Fragment::row(i)))[chunk * kChunk * kFragmentSize];
  }

  template <typename F>
  static HW_DEVICE void for_each_chunk(F f) {
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) f(c);
  }

  HW_DEVICE void read(Fragment (&g)[kChunksPerBlock]) const {
    if (params_.g.view.dtype == DType::kBFloat16) {
      for_each_chunk([&](int c) { g[c] = widen<bf16>(load_transposed<Left>(tiles_.g, kChunk * c)); });
    } else if (params_.g.view.dtype == DType::kFloat16) {
      for_each_chunk([&](int c) { g[c] = widen<fp16>(load_transposed<Left>(tiles_.g, kChunk * c)); });
    } else {
      for_each_chunk([&](int c) { g[c] = generate([&](int i) { return wide(c, i); }); });
    }
  }

  HW_DEVICE void write(const Fragment (&g)[kChunksPerBlock]) const {
    if (params_.g.view.dtype == DType::kBFloat16) {
      for_each_chunk([&](int c) { store_transposed(narrow<bf16>(g[c]), tiles_.g, kChunk * c); });
    } else if (params_.g.view.dtype == DType::kFloat16) {
      for_each_chunk([&](int c) { store_transposed(narrow<fp16>(g[c]), tiles_.g, kChunk * c); });
    } else {
      for_each_chunk([&](int c) {
#pragma unroll
        for (int i = 0; i < Fragment::kElements; ++i) wide(c, i) = g[c][i];
      });
    }
  }

  HW_DEVICE void write_sums(const PerRow& d_a_log, const PerRow& d_bias) const {
    const GateSums& sums = params_.gate_sums;
    const std::int64_t first = (job_.number * sums.heads + job_.head) * sums.dim + channel_;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float a_log = sum_over_row(d_a_log.x[r]);
      const float bias = sum_over_row(d_bias.x[r]);
      if (lane_id() % 4 == 0 && channel_ + 8 * r < sums.dim) {
        sums.a_log[first + 8 * r] = a_log;
        sums.dt_bias[first + 8 * r] = bias;
      }
    }
  }

  const GradientParams& params_;
  const BlockJob& job_;
  ChannelTiles& tiles_;
  const int channel_;  // of the lane's first row
  const GateChannel gates_[2];
  const PerRow to_bits_;
};

}  // namespace headwater::delta::cuda::chunked
