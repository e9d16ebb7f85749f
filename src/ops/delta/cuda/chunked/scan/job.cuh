// The part of the problem that one block of a scan's grid takes.
#pragma once

#include "cuda/scalar.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {

using namespace headwater::cuda;

struct Job {
  int state;        // the index of the sequence, or of the segment
  int first_block;  // an int: it indexes checkpoints, and no memory holds 2^31 of them
  int batch, begin, length;
  int head, key_head;
  int first_value;
  int groups;  // warpgroups that hold state
  int chunks;
  bool reverse;

  HW_DEVICE int chunk_at(int step) const { return reverse ? chunks - 1 - step : step; }
  HW_DEVICE int first_token(int step) const { return begin + chunk_at(step) * kChunk; }
  HW_DEVICE int length_at(int step) const { return min(length - chunk_at(step) * kChunk, kChunk); }
  HW_DEVICE Span tokens_at(int step) const { return {batch, first_token(step), length_at(step)}; }
};

// The sequence that is rank-th in length, so that the longest start first. Past 32 sequences the order
// matters little.
HW_DEVICE std::int64_t sequence_by_length(const Sequences& sequences, std::int64_t rank) {
  if (!sequences.packed() || sequences.count > kWarpSize) return rank;
  const std::int64_t length = lane_id() < sequences.count ? sequences.span(lane_id()).length : -1;
  int longer = 0;
  for (int lane = 0; lane < sequences.count; ++lane) {
    const std::int64_t other = __shfl_sync(kAllLanes, length, lane);
    longer += other > length || (other == length && lane < lane_id());
  }
  return __ffs(__ballot_sync(kAllLanes, longer == rank)) - 1;
}

HW_DEVICE Job find_job(const ScanParams& params, int groups) {
  const Problem& problem = params.problem;
  const Sequences& sequences = problem.sequences;
  const unsigned slices = ceil_div(params.state_columns(), groups * kPanel);
  std::int64_t state = blockIdx.x / slices / problem.value_heads;
  Block part;
  if (params.segment == 0) {
    state = sequence_by_length(sequences, state);
    part = {state, sequences.span(state)};
  } else {
    part = sequences.block(state, params.segment);
  }
  const Span& span = part.span;
  const int head = static_cast<int>(blockIdx.x / slices % problem.value_heads);
  const int first_value = static_cast<int>(blockIdx.x % slices) * groups * kPanel;
  return {.state = static_cast<int>(state),
          .first_block = static_cast<int>(first_block_of(sequences, part)),
          .batch = static_cast<int>(span.batch),
          .begin = static_cast<int>(span.begin),
          .length = static_cast<int>(span.length),
          .head = head,
          .key_head = problem.key_head(head),
          .first_value = first_value,
          .groups = min(groups, ceil_div(params.state_columns() - first_value, kPanel)),
          .chunks = ceil_div(static_cast<int>(span.length), kChunk),
          .reverse = params.reverse};
}

}  // namespace headwater::delta::cuda::chunked
