// Finds the chunks whose keys are so alike that bf16 operands are too coarse for them.
#pragma once

#include "cuda/lanes.cuh"
#include "ops/delta/cuda/chunked/scan/slot.cuh"

namespace headwater::delta::cuda::chunked {

// The tests take L with its diagonal and without decay: the decay's own gradient cancels even between two
// alike neighbours.
struct Likeness {
  // The steps overshoot so far that they damp no earlier error. A rounded step may even amplify it.
  bool reflecting;
  // The tokens undo one another's writes, so sums over them cancel, in the scans and the gradient kernel. The
  // measure is the sum of L's squares: about 120 beta^2 / K for random keys, and 120 beta^2 for equal ones.
  // So it is with reflecting steps, and among few key channels.
  bool delicate;
  // The keys span few directions, whatever beta is. A rounded key writes a little into the others, where
  // nothing erases it, so the scans need split operands.
  bool narrow;

  HW_DEVICE Likeness(const Fragment& l, int key_dim) {
    constexpr float kThreshold = 16.0F;   // with unit keys and beta 1, the two tests agree
    constexpr float kReflecting = 36.0F;  // the diagonal's squares at a beta of 1.5
    constexpr int kFewKeys = 64;
    float below = 0.0F;
#pragma unroll
    for (const float x : below_diagonal(l).x) below += x * x;
    const PerRow own = holds_diagonal() ? diagonal(l) : PerRow{};
    below = sum_lanes(below);
    const float along = sum_lanes(own.x[0] * own.x[0] + own.x[1] * own.x[1]);
    reflecting = along >= kReflecting;
    delicate = below >= kThreshold || reflecting || key_dim < kFewKeys;
    narrow = below > along;
  }
};

// Tells the state's warps how careful to be, and the next kernel whether it needs the chunk's remainders.
//
// A transposed summary's state is near the identity, and alike keys read only its small part along them.
template <typename Rule>
HW_DEVICE Care choose_care(const Likeness& likeness, Slot<Rule>& slot, const ScanParams& params,
                           const Job& job, int step) {
  const bool split = likeness.delicate || likeness.narrow;
  const bool weighs = params.gives_weights();
  const Care care{split, likeness.reflecting || (split && weighs)};
  if (lane_id() == 0) {
    slot.care = care;
    if (params.remainders.flags != nullptr && job.first_value == 0)
      params.remainders.present(job.first_block, job.head, job.chunk_at(step)) =
          weighs ? split : likeness.delicate;
  }
  return care;
}

}  // namespace headwater::delta::cuda::chunked
