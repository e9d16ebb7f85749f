// The kernel behind every merge of partial results.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "ops/attention/params.h"

namespace headwater::attention::cuda {

// Where a token's parts are, if only the device knows.
struct alignas(16) Placement {
  std::int64_t token = 0;  // its index in batch row 0 of the parts
  int count = 0;           // of parts. A token with only one has its results already.
};

struct MergeJob {
  // With placements, its count only tunes the kernel. The count alone fixes the order of the sums.
  Merge parts;
  Side queries;                           // for the gaps; by default there are none
  const Placement* placements = nullptr;  // [batch, time]; may be absent
};

void launch_merge(const MergeJob& job, const Forward& results, cudaStream_t stream);

}  // namespace headwater::attention::cuda
