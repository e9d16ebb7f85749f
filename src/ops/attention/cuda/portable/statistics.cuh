// What the backward pass needs to know about each query, laid out for cp.async.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/tile.cuh"
#include "ops/attention/params.h"

namespace headwater::attention::cuda::portable {

// Of 16 queries of one head. An empty row, or one past the sequence's end, has an lse of +inf and a delta of
// 0.
struct Statistics {
  static constexpr int kQueries = headwater::cuda::kFragmentSize;
  headwater::cuda::ColumnVector<kQueries> lse, delta;
};

// [head, block of queries], with the blocks numbered as Sequences numbers them.
struct StatisticsTable {
  Statistics* data = nullptr;
  std::int64_t blocks = 0;

  HW_DEVICE Statistics* of_sequence(const Problem& problem, std::int64_t sequence) const {
    return data + problem.queries.sequences.first_block(sequence, Statistics::kQueries);
  }

  // From there.
  HW_DEVICE std::int64_t offset(int head, unsigned query) const {
    return head * blocks + query / Statistics::kQueries;
  }
};

void compute_statistics(const Problem& problem, const Backward& gradients, const StatisticsTable& table,
                        cudaStream_t stream);

}  // namespace headwater::attention::cuda::portable
