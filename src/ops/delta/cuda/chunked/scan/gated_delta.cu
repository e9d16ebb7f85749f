#include "ops/delta/cuda/chunked/scan/gated_delta.cuh"
#include "ops/delta/cuda/chunked/scan/kernel.cuh"

namespace headwater::delta::cuda::chunked {

template <>
void launch_scan<Rule::kGatedDelta, false>(const ScanParams& params, cudaStream_t stream) {
  launch_for_shape<GatedDelta, false>(params, stream);
}

}  // namespace headwater::delta::cuda::chunked
