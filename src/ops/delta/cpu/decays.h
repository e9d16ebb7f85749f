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

// Finds the products of q and a with the first `count` keys, for a row of M and one of L. It takes whole
// groups of keys, so a few more products are written. Then it multiplies those keys by `decay`, if there is
// one.
HW_INLINE void multiply_keys(const float* q, const float* a, Matrix keys, int count, int cols, float* of_q,
                             float* of_a, const float* decay) {
  constexpr int kGroup = 4;  // keys that share the loads of q and a
  for (int first = 0; first < count; first += kGroup) {
    Vec dots[2 * kGroup] = {};
    for (int col = 0; col < cols; col += kLanes) {
      const Vec query = load(q + col);
      const Vec probe = load(a + col);
      const Vec factor = decay != nullptr ? load(decay + col) : Vec{};
      HW_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        const Vec key = load(keys[first + j] + col);
        dots[j] = fma(query, key, dots[j]);
        dots[kGroup + j] = fma(probe, key, dots[kGroup + j]);
        if (decay != nullptr) store(keys[first + j] + col, key * factor);
      }
    }
    float sums[2 * kGroup];
    store_sums<2 * kGroup>(sums, dots);
    __builtin_memcpy(of_q + first, sums, sizeof sums / 2);
    __builtin_memcpy(of_a + first, sums + kGroup, sizeof sums / 2);
  }
}

void apply_channel_decays(const Head& head, const Chunk& chunk);
void undo_channel_decays(const Head& head, const Chunk& chunk, const BackwardScratch& scratch);

// A head's decay comes out of the sums over channels, so the value heads of one key head can share those.
void find_gram(const Head& head, const Chunk& chunk);
void apply_head_decay(const Head& head, const Chunk& chunk);
void undo_head_decay(const Head& head, const Chunk& chunk, const BackwardScratch& scratch);

}  // namespace headwater::delta::cpu::HW_ISA
