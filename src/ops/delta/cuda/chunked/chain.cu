// Chains the segments of each sequence, in fp32.
//
// A segment turns the state S that enters it into A + B S, and its summary is [A | B]. A block carries eight
// value columns of one head's S through the segments, and overwrites each A with the S that enters there.
// Four lanes share a row.
#include "cuda/launch.h"
#include "cuda/scalar.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

constexpr int kColumns = 8;
constexpr int kSharers = 4;
constexpr int kOwnColumns = kColumns / kSharers;
constexpr int kBatch = 16;  // loads in flight
constexpr int kMostThreads = kMaxHeadDim * kSharers;

struct alignas(16) Row {
  float x[kColumns];
};

// The row of B, whose elements are `stride` apart, times S. All four lanes get it.
HW_DEVICE Row multiply(const float* b, std::int64_t stride, const Row* s, int keys) {
  Row sum{};
#pragma unroll 1
  for (int first = threadIdx.x % kSharers; first < keys; first += kBatch * kSharers) {
    float weights[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int j = first + n * kSharers;
      weights[n] = j < keys ? b[j * stride] : 0.0F;
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const Row row = s[min(first + n * kSharers, keys - 1)];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sum.x[c] += weights[n] * row.x[c];
    }
  }
#pragma unroll
  for (float& x : sum.x) {
    x += __shfl_xor_sync(kAllLanes, x, 1);
    x += __shfl_xor_sync(kAllLanes, x, 2);
  }
  return sum;
}

__global__ __launch_bounds__(kMostThreads) void chain_kernel(const __grid_constant__ ScanParams scan,
                                                             View first_state, View last_state) {
  __shared__ Row states[2][kMaxHeadDim];
  const Problem& problem = scan.problem;
  const View& summaries = scan.last_state;
  const unsigned slices = ceil_div(problem.value_dim, kColumns);
  const std::int64_t sequence = blockIdx.x / slices / problem.value_heads;
  const int head = blockIdx.x / slices % problem.value_heads;
  const bool live = threadIdx.x / kSharers < problem.key_dim;
  const int key = live ? threadIdx.x / kSharers : 0;
  const int own = threadIdx.x % kSharers * kOwnColumns;
  const int value = blockIdx.x % slices * kColumns + own;
  const auto for_own_columns = [&](auto f) {
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
      if (live && value + c < problem.value_dim) f(c);
    }
  };

  float s[kOwnColumns] = {};
  if (first_state) {
    for_own_columns([&](int c) { s[c] = *first_state.at<float>(sequence, head, key, value + c); });
  }
  const int segments = ceil_div<std::int64_t>(problem.sequences.span(sequence).length, scan.segment);
  const std::int64_t first = problem.sequences.first_block(sequence, scan.segment);
  for (int step = 0; step < segments; ++step) {
    const std::int64_t segment = first + (scan.reverse ? segments - 1 - step : step);
    Row* const entering = states[step % 2];
    if (live) reinterpret_cast<float2&>(entering[key].x[own]) = {s[0], s[1]};
    for_own_columns([&](int c) {
      float& a = *summaries.at<float>(segment, head, key, value + c);
      const float written = a;
      a = s[c];
      s[c] = written;
    });
    __syncthreads();  // S is whole; and with two copies, no one still reads the one written next
    const Row kept = multiply(summaries.at<float>(segment, head, key, scan.identity_column()),
                              summaries.stride[3], entering, problem.key_dim);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (c - c % kOwnColumns == own) s[c % kOwnColumns] += kept.x[c];
    }
  }
  if (last_state) {
    for_own_columns([&](int c) { *last_state.at<float>(sequence, head, key, value + c) = s[c]; });
  }
}

}  // namespace

void chain_segments(const ScanParams& summarizing, const View& first_state, const View& last_state,
                    cudaStream_t stream) {
  const Problem& problem = summarizing.problem;
  launch(chain_kernel,
         {"kda chain", problem.sequences.count * problem.value_heads * ceil_div(problem.value_dim, kColumns),
          ceil_div(problem.key_dim * kSharers, kWarpSize) * kWarpSize, 0, stream},
         summarizing, first_state, last_state);
}

}  // namespace headwater::delta::cuda::chunked
