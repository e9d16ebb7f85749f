// The memory that one worker uses for one task. Token matrices have kChunk rows unless stated; K and V are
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

// Neighbouring value heads that go through a sequence in turns. Their rows lie in the same pages, and those
// that have the same key head do its work once.
struct Team {
  std::int64_t sequence;
  int first, size;
};

inline constexpr int kMaxTeam = 4;

int team_size(const Problem& problem);

// The rows that a chunk adds to the state: DPLR's tokens write twice, and the others' once.
HW_INLINE constexpr int written_rows(Rule rule) { return rule == Rule::kDplr ? 2 * kChunk : kChunk; }

// A chunk's vectors in key space, or their gradients. They lie one below the other, so q is also [Q; A], and
// b is also [B; K]. In the rules that have no a and b of their own, both are k.
struct KeyRows {
  Matrix q, a, b, k;
};

// All that is known about a chunk. chunk.h defines the symbols.
struct Chunk {
  // The same for the value heads of one key head.
  KeyRows keys;  // after the L2 norm
  Matrix norms;  // the factors that normalised q and k: two rows with a lane per token
  Matrix gram;   // the gated delta rule's [Q; K] K^T

  Matrix decay;    // g, and then exp(g); the gated delta rule has one row with a lane per token
  Matrix between;  // the gated delta rule's e(j, i], above a row of e(start, i]
  Matrix gamma;    // two rows that add up to the decay over the whole chunk
  Matrix beta;     // a row per token if beta is per channel, or else one row with a lane per token
  Matrix readers;  // [Qh; Ah]
  Matrix writers;  // W
  Matrix pairs;    // [M; L], with anything above the diagonals
  Matrix u;        // X, which starts with U
  Matrix v;        // V, right below U. If there is a beta, solve() makes it the residual R.
};

struct ForwardScratch {
  Chunk chunk;
  Matrix states[kMaxTeam];
  Matrix o;
};

struct BackwardScratch {
  Chunk chunks[kSegmentChunks];
  Matrix states[kSegmentChunks];  // entering each chunk
  Matrix d_states[kMaxTeam];
  Matrix d_reads;    // [dO; dP]
  Matrix by_value;   // [dO; dP; X]^T
  Matrix by_key;     // [dQh; dAh; dW]^T
  Matrix d_decayed;  // [dQh; dAh; dW]
  Matrix d_pairs;    // [dM; dL]
  Matrix d_gamma;    // one row
  KeyRows d_keys;
  Matrix dv;
  Matrix dg;      // shaped as `decay`
  Matrix d_beta;  // one row with a lane per token
  Matrix raw;     // an input that is read again, as it was before its activation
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
