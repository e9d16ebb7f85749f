#include "ops/delta/cuda/chunked/scan.cuh"

namespace headwater::delta::cuda::chunked {

void scan_on_any_gpu(const ScanParams& params, cudaStream_t stream) { launch_scan<false>(params, stream); }

}  // namespace headwater::delta::cuda::chunked
