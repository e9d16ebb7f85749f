#include "ops/delta/cuda/chunked/scan/kda.cuh"
#include "ops/delta/cuda/chunked/scan/kernel.cuh"

namespace headwater::delta::cuda::chunked {

template <>
void launch_scan<Rule::kKda, true>(const ScanParams& params, cudaStream_t stream) {
  launch_for_shape<Kda, true>(params, stream);
}

}  // namespace headwater::delta::cuda::chunked
