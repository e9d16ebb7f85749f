// Sums across the lanes of a warp. The order is fixed, and every lane gets the same bits.
#pragma once

#include "cuda/scalar.cuh"

namespace headwater::cuda {

// Over each group of kLanes lanes that lie `step` apart; both are powers of two. The whole warp must call it.
template <int kLanes = kWarpSize>
HW_DEVICE float sum_lanes(float x, int step = 1) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    x += __shfl_xor_sync(kAllLanes, x, distance * step);
  return x;
}

}  // namespace headwater::cuda
