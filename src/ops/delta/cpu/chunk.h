// The rules over one chunk, as matrix products. Tokens are rows, S enters the chunk and S' leaves it. A token
// probes the state with a and finds p, writes u at b, and reads its output with q:
//
//   P  = Ah S + L X          DPLR:        X = [U; V]    U = P
//   O  = scale (Qh S + M X)  the others:  X = U         U = beta R      R = V - P      a = b = k
//   S' = gamma S + W^T X
//
// Row j of X is written at w_j, which is b_j for U and k_j for V. With e = exp(g), and e(j, i] the product of
// e over the tokens after j up to i:
//
//   Qh_i = q_i e(start, i]      M_ij = q_i . w_j e(j, i]   for j <= i      gamma = e(start, end]
//   Ah_i = a_i e(start, i]      L_ij = a_i . w_j e(j, i]   for j < i       W_j   = w_j e(j, end]
//
// DPLR probes before the token's own decay, so there the products in Ah and L stop at i - 1.
//
// Decays are only ever multiplied together, so any g from 0 down to -inf takes the same path. U comes from
// forward substitution, which is as stable as the recurrence itself when keys are alike.
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

// These read the chunk's tokens and find all that does not depend on the state: first the key head's part,
// and then the value head's.
void prepare_keys(const Head& head, const Span& span, const Chunk& chunk);
void prepare_values(const Head& head, const Span& span, const Chunk& chunk);

// Finds U and R, and O unless `o` has no data.
void solve(const Head& head, const Chunk& chunk, Matrix state, Matrix o);

// to = gamma * from + left^T right, over `depth` rows of each. `to` may be `from`.
void advance(const Head& head, const Chunk& chunk, Matrix from, Matrix to, Matrix left, Matrix right,
             int depth);

}  // namespace headwater::delta::cpu::HW_ISA
