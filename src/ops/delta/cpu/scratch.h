// The memory that one worker uses for one head. Token matrices have kChunk rows unless stated; K and V are
// padded with zeros to whole vectors, and so is a short chunk to whole rows.
#pragma once

#include <cstdint>

#include "core/workspace.h"
#include "cpu/matrix.h"
#include "ops/delta/params.h"

namespace headwater::delta::cpu {

using headwater::cpu::Matrix;
using headwater::cpu::padded;

// Work inside a chunk grows with its length, while the products with the state already run at full speed
// at 16.
inline constexpr int kChunk = 16;

// The forward pass saves the state once per segment, and the backward pass replays a segment at a time.
inline constexpr int kSegmentChunks = 8;
inline constexpr int kSegment = kSegmentChunks * kChunk;

// What token i sees of the key of token j <= i, decayed from j to i.
struct Pair {
  float qk;  // M_ij
  float kk;  // L_ij
};

// All that is known about a chunk. chunk.h defines the symbols.
struct Chunk {
  Matrix q, k;     // after the L2 norm
  Matrix decay;    // exp(g)
  Matrix v;        // V, until solve() makes it the residual R
  Matrix beta;     // a row per token if beta is per channel, or else one row with a lane per token
  Matrix gamma;    // two rows that add up to the decay over the whole chunk
  Matrix readers;  // [Qh; Kh]
  Matrix writers;  // Kw
  Matrix u;        // U
  Matrix norms;    // the factors that normalised q and k: two rows with a lane per token
  Pair (*pairs)[kChunk];
};

struct ForwardScratch {
  Chunk chunk;
  Matrix state;
  Matrix reads;  // [Qh; Kh] S
};

struct BackwardScratch {
  Chunk chunks[kSegmentChunks];
  Matrix states[kSegmentChunks];  // entering each chunk
  Matrix d_state;
  Matrix d_reads;    // [dO; -dV]
  Matrix dv;         // Y, and then dV
  Matrix by_value;   // [dO; -dV; U]^T
  Matrix by_key;     // [dQh; dKh; dKw]^T
  Matrix d_decayed;  // [dQh; dKh; dKw]
  Matrix d_pairs;    // [dM; dL]
  Matrix d_gamma;    // one row
  Matrix dq, dk, dg;
  Matrix raw_gate;
};

// The states that enter each segment of each head.
struct Checkpoints {
  float* data;

  HW_INLINE Matrix at(const Problem& problem, std::int64_t sequence, int head, std::int64_t segment) const {
    const std::int64_t block = problem.sequences.first_block(sequence, kSegment) + segment;
    const std::int64_t cols = padded(problem.value_dim);
    return {data + (block * problem.value_heads + head) * problem.key_dim * cols, cols};
  }
};

ForwardScratch take_forward_scratch(Arena& arena, const Problem& problem);
BackwardScratch take_backward_scratch(Arena& arena, const Problem& problem);
Checkpoints take_checkpoints(Arena& arena, const Problem& problem);

}  // namespace headwater::delta::cpu
