// One chunk in shared memory: filled by a preparing warp, read by the warps that hold the state.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/warpgroup.cuh"
#include "ops/delta/cuda/chunked/gate.cuh"
#include "ops/delta/cuda/chunked/solve.cuh"

namespace headwater::delta::cuda::chunked {

using WideStrip = Tile<float, kChunk, kPanel / 2>;

// 64 key channels of the chunk.
struct Panel {
  // Neighbours, so that one product reads the state with both. They arrive raw and become Kh and Qh.
  Strip k, q;
  Strip k_to_end;  // Kw
  Strip scratch;   // in the end, for a delicate chunk, the remainder of Kw

  // The raw gate arrives where nothing is needed yet. In fp32 it comes in two halves.
  HW_DEVICE Strip& gate() { return k_to_end; }
  HW_DEVICE WideStrip& wide_gate(int half) { return reinterpret_cast<WideStrip*>(&k_to_end)[half]; }
};

template <int kPanels, int kGroups>
struct alignas(1024) Slot {
  static constexpr int kPanelCount = kPanels;

  Panel panels[kPanels];
  Strip values[kGroups];                 // one for each warpgroup, which also stages its results there
  Solver solver;                         // T - I above W
  ColumnVector<kPanels * kPanel> decay;  // over the whole chunk
  ColumnVector<kChunk> k_scale, q_scale, write_scale;  // r, rq and c = beta r
  bool delicate;
  Barrier loaded, ready, consumed;
};

// The part of the problem that one block of the grid scans.
struct Job {
  int state;        // the index of the sequence, or of the segment
  int first_block;  // used only with checkpoints, of which no memory holds 2^31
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

}  // namespace headwater::delta::cuda::chunked
