// Adds up the gradients that a group of value heads gives to its q or k, in a fixed order.
#include "cuda/launch.h"
#include "cuda/piece.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

constexpr int kThreads = 256;

// A block takes one key head of one block of tokens, so the rows outside all packed sequences are left alone.
template <typename T>
__global__ __launch_bounds__(kThreads) void sum_kernel(const __grid_constant__ Problem problem, int group,
                                                       TokenView parts, TokenView sums) {
  const Span tokens = problem.sequences.block(blockIdx.x / problem.key_heads, kBlock).span;
  const int head = blockIdx.x % problem.key_heads;
  const int pieces = ceil_div(problem.key_dim, Piece<T>::kSize);
  for (int n = threadIdx.x; n < tokens.length * pieces; n += kThreads) {
    const auto place = [&](const TokenView& tensor, int of_head) {
      return window(tensor, tokens, of_head).from_row(n / pieces).from_column(n % pieces * Piece<T>::kSize);
    };
    float sum[Piece<T>::kSize] = {};
    for (int member = 0; member < group; ++member) {
      const auto part = Piece<T>::read(place(parts, head * group + member));
#pragma unroll
      for (int i = 0; i < Piece<T>::kSize; ++i) sum[i] += part[i];
    }
    Piece<T>::generate([&](int i) { return sum[i]; }).write(place(sums, head));
  }
}

}  // namespace

void sum_over_groups(const Problem& problem, int group, const TokenView& parts, const TokenView& sums,
                     cudaStream_t stream) {
  launch(problem.q.dtype == DType::kBFloat16 ? sum_kernel<bf16> : sum_kernel<fp16>,
         {"the delta rule's group sums", problem.sequences.block_capacity(kBlock) * problem.key_heads,
          kThreads, 0, stream},
         problem, group, parts, sums);
}

}  // namespace headwater::delta::cuda::chunked
