// How the Hopper kernels' warps wait for each other, beside the rings.
#pragma once

#include "cuda/named_barrier.cuh"
#include "cuda/ring.cuh"

namespace headwater::attention::cuda::hopper {

using headwater::cuda::arrive_at;
using headwater::cuda::sync_at;

// Ring::release() for a warp whose lanes may have drifted apart. They meet again afterwards too. If the
// branch round the arriving lane ends where other paths join, ptxas takes a loop's counters out of uniform
// registers, and every wgmma then needs several more instructions.
template <int kStages>
HW_DEVICE void release(headwater::cuda::Ring<kStages>& ring, unsigned item) {
  __syncwarp();
  ring.release(item);
  __syncwarp();
}

}  // namespace headwater::attention::cuda::hopper
