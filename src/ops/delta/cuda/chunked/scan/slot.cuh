// One chunk in shared memory: filled by a preparing warp, read by the warps that hold the state.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/warpgroup.cuh"
#include "ops/delta/cuda/chunked/scan/job.cuh"
#include "ops/delta/cuda/chunked/scan/solve.cuh"

namespace headwater::delta::cuda::chunked {

// A panel's gate in fp32 takes two neighbouring strips, with a half of the channels in each.
using WideStrip = Tile<float, kChunk, kPanel / 2>;

HW_DEVICE const WideStrip& wide_gate(const Strip* strips, int half) {
  return reinterpret_cast<const WideStrip&>(strips[half]);
}

// How much of a chunk's step has 16 bits. likeness.cuh decides.
struct Care {
  bool split;     // the writers, the small matrices, and all that is made from the errors
  bool thorough;  // also the state as it is read, the error's reader and the scores
};

// The rule's first kOperands strips arrive raw from the tensors, followed by the gate if each channel has
// one.
template <typename Rule>
struct Slot {
  Strip panels[Rule::kPanels][Rule::kStrips];  // 64 key channels each
  Strip values[Rule::kGroups];                 // one for each warpgroup, which also stages its results there
  Mixer mixers[Rule::kWriters];                // T - I above W; and for DPLR, Lak above Mqk
  typename Rule::Factors factors;              // whatever else its step needs
  Care care;                                   // that this step takes
  Barrier loaded, ready, consumed;             // by the copy engine, the preparer and the state's warps
};

// Calls f(a panel's strips, column) for each 16 key channels.
template <typename Rule, typename F>
HW_DEVICE void for_each_fragment(const Slot<Rule>& slot, F f) {
#pragma unroll 1
  for (const auto& panel : slot.panels) {
#pragma unroll
    for (int column = 0; column < kPanel; column += kFragmentSize) f(panel, column);
  }
}

}  // namespace headwater::delta::cuda::chunked
