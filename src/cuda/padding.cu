#include <algorithm>
#include <cstdint>

#include "cuda/launch.h"
#include "cuda/padding.h"
#include "cuda/scalar.cuh"

namespace headwater::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMostBlocks = 512;  // one wave, since there is usually nothing to do

// Only the device knows how many rows there are, so a fixed grid strides over them, a block to a row.
__global__ void __launch_bounds__(kThreads)
    zero_rows(const Sequences sequences, const __grid_constant__ PaddedResults results) {
  const Span covered = sequences.covered();

  for (std::int64_t i = blockIdx.x; i < sequences.tokens - covered.length; i += gridDim.x) {
    const std::int64_t token = i < covered.begin ? i : i + covered.length;
#pragma unroll 1
    for (const auto& [view, heads, dim] : results.list) {
      if (heads == 0) break;
      const auto elements = static_cast<unsigned>(heads * dim);
      for (unsigned element = threadIdx.x; element < elements; element += kThreads) {
        store_float(view, view.offset(0, token, element / dim, element % dim), 0.0F);
      }
    }
  }
}

}  // namespace

void zero_padding(const Sequences& sequences, const PaddedResults& results, cudaStream_t stream) {
  if (!sequences.packed()) return;
  launch(zero_rows, {"zeroing the padding", std::min(sequences.tokens, kMostBlocks), kThreads, 0, stream},
         sequences, results);
}

}  // namespace headwater::cuda
