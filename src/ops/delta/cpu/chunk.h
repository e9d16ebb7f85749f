// The delta rule over one chunk, as matrix products. Tokens are rows, S enters the chunk and S' leaves it.
// With a = exp(g), and a(j, i] the product of a over the tokens after j up to i:
//
//   Qh_i = q_i a(start, i]      M_ij = q_i . k_j a(j, i]   for j <= i      gamma = a(start, end]
//   Kh_i = k_i a(start, i]      L_ij = k_i . k_j a(j, i]   for j < i       Kw_j  = k_j a(j, end]
//
//   R  = V - Kh S - L U         U = beta R
//   O  = scale (Qh S + M U)
//   S' = gamma S + Kw^T U
//
// Decays are only ever multiplied together, so any g from 0 down to -inf takes the same path. U comes from
// forward substitution, which is as stable as the recurrence itself when keys are alike.
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

// Reads the chunk's tokens and finds all that does not depend on the state.
void prepare(const Head& head, const Span& span, const Chunk& chunk);

// Finds U, and leaves O in the first kChunk of the 2 * kChunk rows of `reads`.
void solve_with_output(const Head& head, const Chunk& chunk, Matrix state, Matrix reads);

// Finds U and R, with `reads` as scratch.
void solve(const Head& head, const Chunk& chunk, Matrix state, Matrix reads);

// to = gamma * from + left^T right, over `depth` rows of each. `to` may be `from`.
void advance(const Head& head, const Chunk& chunk, Matrix from, Matrix to, Matrix left, Matrix right,
             int depth);

}  // namespace headwater::delta::cpu::HW_ISA
