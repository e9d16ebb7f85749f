//   d dt_bias[h, c] = sum over parts of dt_bias[part, h, c]
//   d a_log[h]      = sum over parts and c of a_log[part, h, c]
#include <cstdint>

#include "cuda/gate_sums.h"
#include "cuda/lanes.cuh"
#include "cuda/launch.h"
#include "cuda/scalar.cuh"

namespace headwater::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarpSize;

// A block takes 32 channels, one per lane, and deals the parts out to its warps. a_log's sums replace part 0.
__global__ void __launch_bounds__(kThreads) sum_parts(const GateSums sums, const View d_dt_bias) {
  __shared__ float2 shares[kWarps][kWarpSize];
  const int warp = warp_id();
  const int lane = lane_id();
  const std::int64_t columns = std::int64_t{sums.heads} * sums.dim;
  const std::int64_t column = std::int64_t{blockIdx.x} * kWarpSize + lane;

  float2 sum = {};
  if (column < columns) {
#pragma unroll 8
    for (std::int64_t part = warp; part < sums.parts; part += kWarps) {
      sum.x += sums.a_log[part * columns + column];
      sum.y += sums.dt_bias[part * columns + column];
    }
  }
  shares[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || column >= columns) return;

  for (int other = 1; other < kWarps; ++other) {
    sum.x += shares[other][lane].x;
    sum.y += shares[other][lane].y;
  }
  if (sums.parts > 0) sums.a_log[column] = sum.x;
  if (d_dt_bias) store_float(d_dt_bias, d_dt_bias.offset(0, 0, column / sums.dim, column % sums.dim), sum.y);
}

// A warp takes one head.
__global__ void __launch_bounds__(kWarpSize) sum_channels(const GateSums sums, const View d_a_log) {
  const std::int64_t head = blockIdx.x;
  const int channels = sums.parts > 0 ? sums.dim : 0;
  float sum = 0.0F;
  for (std::int64_t c = lane_id(); c < channels; c += kWarpSize) sum += sums.a_log[head * channels + c];
  sum = sum_lanes(sum);
  if (lane_id() == 0) store_float(d_a_log, d_a_log.offset(0, 0, head), sum);
}

}  // namespace

void finish_gate_gradients(const GateSums& sums, const GateParamGradients& gradients, cudaStream_t stream) {
  if (!gradients.a_log && !gradients.dt_bias) return;
  const auto blocks = ceil_div<std::int64_t>(std::int64_t{sums.heads} * sums.dim, kWarpSize);
  launch(sum_parts, {"the gate's sum over tokens", blocks, kThreads, 0, stream}, sums, gradients.dt_bias);
  if (!gradients.a_log) return;
  launch(sum_channels, {"the gate's sum over channels", sums.heads, kWarpSize, 0, stream}, sums,
         gradients.a_log);
}

}  // namespace headwater::cuda
