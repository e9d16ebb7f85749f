// The first step of the backward pass: delta = d_o . o - d_lse, and a copy of lse beside it.
//
// A thread block takes 16 queries of one head, with eight lanes to each.
#include "ops/attention/cuda/portable/statistics.cuh"

#include "cuda/lanes.cuh"
#include "cuda/launch.h"
#include "ops/attention/cuda/score_gradients.cuh"

namespace headwater::attention::cuda::portable {
namespace {

constexpr int kLanes = 8;
constexpr int kThreads = Statistics::kQueries * kLanes;

__global__ void __launch_bounds__(kThreads)
    statistics_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Backward gradients,
                      const StatisticsTable table) {
  const int head = blockIdx.x % problem.heads;
  const std::int64_t number = blockIdx.x / problem.heads;
  const Block block = problem.queries.sequences.block(number, Statistics::kQueries);
  if (block.span.length == 0) return;
  const Span used = problem.queries.span(block.sequence);
  const int row = threadIdx.x / kLanes;
  const std::int64_t token = block.span.begin + row;
  const auto read = [&](const View& view, int channel = 0) {
    return load_float(view, view.offset(used.batch, token, head, channel));
  };

  const float lse = token < used.begin + used.length ? read(gradients.lse) : -INFINITY;
  const int lane = threadIdx.x % kLanes;
  float share = 0.0F;
  if (lse != -INFINITY) {
    if (lane == 0 && gradients.d_lse) share = -read(gradients.d_lse);
#pragma unroll 4
    for (int channel = lane; channel < problem.value_dim; channel += kLanes)
      share = fmaf(read(gradients.d_o, channel), read(gradients.o, channel), share);
  }
  const float delta = sum_lanes<kLanes>(share);
  if (lane != 0) return;
  Statistics& result = table.data[head * table.blocks + number];
  result.lse.at(row) = usable_lse(lse);
  result.delta.at(row) = delta;
}

}  // namespace

void compute_statistics(const Problem& problem, const Backward& gradients, const StatisticsTable& table,
                        cudaStream_t stream) {
  launch(statistics_kernel, {"attention's row statistics", table.blocks * problem.heads, kThreads, 0, stream},
         problem, gradients, table);
}

}  // namespace headwater::attention::cuda::portable
