// What the host hands the fast kernels. Each array has a record for every chunk and head, with the chunks
// numbered as Sequences numbers them.
#pragma once

#include <cstddef>

#include "cuda/token_view.h"
#include "ops/mesa/cuda/paths.h"

namespace headwater::mesa::cuda::fast {

using headwater::cuda::TokenView;

inline constexpr int kStrips = kChunk / 16;  // of a chunk, one for each warp

// Both head sizes are padded to this many fragments of 16.
inline int fragments_of(const Problem& problem) {
  return problem.key_dim <= 64 && problem.value_dim <= 64 ? 4 : 8;
}

struct RecordBytes {
  std::size_t checkpoint, solved;
};

RecordBytes record_bytes(const Problem& problem);

// The norms of a strip's results, and of what rounding is estimated to cost them, in units of the most that
// it may.
struct Estimate {
  float size, error;
};

// What one pass makes: forward, the states that enter each chunk and x; backward, the gradients of the states
// that leave it and y.
struct Records {
  void* key_key = nullptr;
  void* key_value = nullptr;
  void* solved = nullptr;         // may be null if there is no backward pass
  Estimate* estimates = nullptr;  // for each strip of 16 tokens
};

struct Params {
  Problem problem;
  TokenView q, k, v;
  Records forward;
  int* doubtful = nullptr;

  TokenView o;  // may be absent, like the rest of this group
  States final, copy_of_initial;
  View steps, residuals;

  Records backward;
  TokenView d_o, dq, dk, dv;
  States d_final, d_initial;
  Sums sums;
};

void launch_states(const Params& params, bool backward, cudaStream_t stream);
void launch_solves(const Params& params, bool backward, cudaStream_t stream);
void launch_verdicts(const Params& params, bool backward, cudaStream_t stream);
void launch_gradients(const Params& params, cudaStream_t stream);

}  // namespace headwater::mesa::cuda::fast
