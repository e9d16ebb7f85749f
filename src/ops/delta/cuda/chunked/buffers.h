// The chunked path's memory, beside the caller's tensors. docs/delta.md has its sizes.
#pragma once

#include "core/workspace.h"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {

// What the forward scan leaves for the backward pass.
struct Saved {
  Checkpoints states;
  TokenView errors;
  Remainders remainders;

  static Saved take(Arena& arena, const Problem& problem);
  static Saved at(const void* buffer, const Problem& problem);
};

// The forward pass's workspace.
Summaries take_summaries(Arena& arena, const Problem& problem);

// The backward pass's workspace.
struct Scratch {
  Summaries summaries;
  Saved recomputed;
  Checkpoints d_states;
  Remainders remainders;
  TokenView d_errors;  // DPLR's alone; the other rules' is dV
  TokenScales scales;
  TokenView dq, dk;  // the parts, if a key head has several
  TokenShare* shares = nullptr;
  GateSums gate_sums;

  Scratch(Arena& arena, const Problem& problem, bool has_saved);
};

// How many value heads of a group one block of the gradient kernel takes. More would leave too few blocks.
inline int heads_at_once(const Problem& problem) {
  int heads = problem.rule == Rule::kGatedDelta ? 4 : 1;
  while (problem.value_heads / problem.key_heads % heads != 0) --heads;
  return heads;
}

// The heads that go together make one part of dq and dk.
inline int count_parts(const Problem& problem) { return problem.value_heads / heads_at_once(problem); }

inline bool sums_over_groups(const Problem& problem) { return count_parts(problem) != problem.key_heads; }

}  // namespace headwater::delta::cuda::chunked
