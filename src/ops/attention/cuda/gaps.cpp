#include "cuda/padding.h"
#include "ops/attention/cuda/paths.h"

namespace headwater::attention::cuda {

void clear_gaps(const Side& side, const Gaps& first, const Gaps& second, cudaStream_t stream) {
  const auto result = [](const Gaps& gaps) {
    return headwater::cuda::PaddedResults::Result{gaps.view, gaps.heads, gaps.dim, gaps.value};
  };
  headwater::cuda::fill_padding(side.sequences, side.used, {{result(first), result(second)}}, stream);
}

}  // namespace headwater::attention::cuda
