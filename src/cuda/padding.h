// The rows of a packed batch that belong to no sequence.
#pragma once

#include <cuda_runtime.h>

#include "core/sequences.h"
#include "core/view.h"

namespace headwater::cuda {

// Results of the form [1, time, heads, dim]. The list ends at the first that has no heads.
struct PaddedResults {
  static constexpr int kMost = 8;

  struct Result {
    View view;
    int heads = 0;
    int dim = 0;
  } list[kMost];
};

// Zeroes the rows before the first sequence and after the last, in one launch. A dense batch needs none.
void zero_padding(const Sequences& sequences, const PaddedResults& results, cudaStream_t stream);

}  // namespace headwater::cuda
