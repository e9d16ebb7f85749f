#include "ops/delta/cuda/chunked/scan/dplr.cuh"
#include "ops/delta/cuda/chunked/scan/kernel.cuh"

namespace headwater::delta::cuda::chunked {

template <>
void launch_scan<Rule::kDplr, true>(const ScanParams& params, cudaStream_t stream) {
  launch_for_shape<Dplr, true>(params, stream);
}

}  // namespace headwater::delta::cuda::chunked
