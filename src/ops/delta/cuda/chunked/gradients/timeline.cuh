// Sums along time, and the log decays, for fragments whose rows are key channels and whose columns are in
// TokenOrder.
#pragma once

#include "cuda/lanes.cuh"
#include "ops/delta/cuda/chunked/gradients/block.cuh"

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

// Each token gets the value of the one before it, and the first gets 0.
HW_DEVICE Fragment one_token_earlier(const Fragment& a) {
  return generate([&](int i) {
    const int r = Fragment::row_slot(i), slot = Fragment::column_slot(i);
    if (slot > 0) return a[Fragment::element(r, slot - 1)];
    const float previous = __shfl_up_sync(kAllLanes, a[Fragment::element(r, 3)], 1, 4);
    return lane_id() % 4 == 0 ? 0.0F : previous;
  });
}

// One warp's 16 channels of g, in any dtype. The gradient replaces the input.
union GateTile {
  ChannelTile narrow_tile;
  Tile<float, kBlock, kFragmentSize> wide_tile;

  HW_DEVICE void fetch_from(const TokenView& g, const BlockJob& job, int channel) {
    if (g.view.dtype != DType::kFloat32) return narrow_tile.fetch_from(g, job.tokens, job.head, channel);
    fetch<kWarpSize>(wide_tile, window<float>(g, job.tokens, job.head).from_column(channel), TokenOrder{});
  }

  HW_DEVICE void write_to(const TokenView& dg, const BlockJob& job, int channel) const {
    if (dg.view.dtype != DType::kFloat32) return narrow_tile.write_to(dg, job.tokens, job.head, channel);
    write_back(wide_tile, 0, window<float>(dg, job.tokens, job.head).from_column(channel), TokenOrder{});
  }

  HW_DEVICE Fragment chunk(int index, DType dtype) {
    if (dtype == DType::kFloat32) return generate([&](int i) { return wide(index, i); });
    const Left raw = narrow_tile.chunk(index);
    return dtype == DType::kBFloat16 ? widen<bf16>(raw) : widen<fp16>(raw);
  }

  HW_DEVICE void set_chunk(int index, DType dtype, const Fragment& g) {
    if (dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) wide(index, i) = g[i];
    } else {
      narrow_tile.set_chunk(index, dtype == DType::kBFloat16 ? narrow<bf16>(g) : narrow<fp16>(g));
    }
  }

 private:
  HW_DEVICE float& wide(int index, int i) {
    return (&wide_tile.at(Fragment::column(i), Fragment::row(i)))[index * kChunk * kFragmentSize];
  }
};

}  // namespace headwater::delta::cuda::chunked
