// The last step of q's and k's gradients: the sum over a group's value heads, and the L2 norm's share,
//
//   dx = d - x (x . d) / (x . x + epsilon).
//
// A lane takes eight channels, and a row takes the fewest lanes that are a power of two.
#include <bit>

#include "cuda/launch.h"
#include "cuda/scalar.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

constexpr int kThreads = 256;
constexpr int kWidth = 8;

struct Place {
  std::int64_t batch, token;
  int channel;
  bool live;
};

template <typename T>
HW_DEVICE void add(float (&sum)[kWidth], const TokenView& tensor, const Place& place, int head) {
  if (!place.live) return;
  const T* first = tensor.view.at<T>(place.batch, place.token, head, place.channel);
  alignas(16) T x[kWidth];
  if (tensor.vectors) {
    reinterpret_cast<uint4&>(x) = *reinterpret_cast<const uint4*>(first);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      x[i] = place.channel + i < tensor.dim ? first[i * tensor.view.stride[3]] : T{};
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sum[i] += static_cast<float>(x[i]);
}

template <typename T>
HW_DEVICE void write(const float (&x)[kWidth], const TokenView& tensor, const Place& place, int head) {
  if (!place.live) return;
  T* first = tensor.view.at<T>(place.batch, place.token, head, place.channel);
  if (tensor.vectors) {
    *reinterpret_cast<uint4*>(first) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]),
                                        pack<T>(x[6], x[7])};
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (place.channel + i < tensor.dim) first[i * tensor.view.stride[3]] = static_cast<T>(x[i]);
    }
  }
}

HW_DEVICE float dot(const float (&a)[kWidth], const float (&b)[kWidth], int lanes) {
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sum += a[i] * b[i];
  for (int distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return sum;
}

template <typename T>
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ FinishParams params,
                                                          int lane_bits) {
  const Problem& problem = params.problem;
  const Sequences& sequences = problem.sequences;
  const std::uint64_t row = (std::uint64_t{blockIdx.x} * kThreads + threadIdx.x) >> lane_bits;
  const int lanes = 1 << lane_bits;
  const int head = static_cast<int>(row % problem.key_heads);
  Place place{static_cast<std::int64_t>(row / problem.key_heads / sequences.tokens),
              static_cast<std::int64_t>(row / problem.key_heads % sequences.tokens),
              static_cast<int>(threadIdx.x & (lanes - 1)) * kWidth};
  place.live = place.batch < sequences.batch && place.channel < problem.key_dim &&
               (!sequences.packed() ||
                (place.token >= sequences.boundary(0) && place.token < sequences.boundary(sequences.count)));

  const int group = problem.value_heads / problem.key_heads;
  float d[2][kWidth] = {};
  float x[2][kWidth] = {};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (problem.qk_l2norm) add<T>(x[n], params.tensors[n].input, place, head);
    for (int member = 0; member < group; ++member)
      add<T>(d[n], params.tensors[n].partial, place, head * group + member);
  }
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (problem.qk_l2norm) {
      const float along = dot(x[n], d[n], lanes) / (dot(x[n], x[n], lanes) + kL2NormEpsilon);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) d[n][i] -= along * x[n][i];
    }
    write<T>(d[n], params.tensors[n].gradient, place, head);
  }
}

}  // namespace

void finish_key_gradients(const FinishParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const int lane_bits = std::bit_width(static_cast<unsigned>(ceil_div(problem.key_dim, kWidth) - 1));
  const std::int64_t rows = problem.sequences.batch * problem.sequences.tokens * problem.key_heads;
  launch(problem.q.dtype == DType::kBFloat16 ? finish_kernel<bf16> : finish_kernel<fp16>,
         {"kda key gradients", ceil_div<std::int64_t>(rows << lane_bits, kThreads), kThreads, 0, stream},
         params, lane_bits);
}

}  // namespace headwater::delta::cuda::chunked
