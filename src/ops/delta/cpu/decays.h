// The two kinds of decay: one per key channel (KDA and DPLR), or one per head (the gated delta rule).
//
// Applying them takes a chunk's keys and log decays to the Qh, Ah, W, M, L and gamma of chunk.h. Undoing them
// takes the gradients of those to d_keys and dg.
//
// dg_i is the sum of exactly those terms that hold e_i as a factor. The usual suffix sum of q dq - k dk
// reaches it by cancellation, and leaves only rounding noise under a steep decay.
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

void apply_channel_decays(const Head& head, const Chunk& chunk);
void undo_channel_decays(const Head& head, const Chunk& chunk, const BackwardScratch& scratch);

// A head's decay comes out of the sums over channels, so the value heads of one key head can share those.
void find_gram(const Head& head, const Chunk& chunk);
void apply_head_decay(const Head& head, const Chunk& chunk);
void undo_head_decay(const Head& head, const Chunk& chunk, const BackwardScratch& scratch);

}  // namespace headwater::delta::cpu::HW_ISA
