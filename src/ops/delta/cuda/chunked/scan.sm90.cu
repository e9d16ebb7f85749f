#include "ops/delta/cuda/chunked/scan.cuh"

namespace headwater::delta::cuda::chunked {

void scan_on_hopper(const ScanParams& params, cudaStream_t stream) { launch_scan<true>(params, stream); }

}  // namespace headwater::delta::cuda::chunked
