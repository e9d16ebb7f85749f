// A chunk of tokens, as matrix products. A and C are the states that enter it, and e(j, i] is the decay after
// token j up to token i. Token i has states of its own, which are never formed:
//
//   A_i p   = e(start, i] A p   + sum_{j <= i} e(j, i] beta_j (k_j . p) k_j
//   C_i^T x = e(start, i] C^T x + sum_{j <= i} e(j, i] beta_j (k_j . x) v_j
//   C_i d   = e(start, i] C d   + sum_{j <= i} e(j, i] beta_j (v_j . d) k_j
//
// Each token's vector takes one lane. So a product serves the whole chunk, and the solver's dot products need
// no shuffles.
#pragma once

#include "cpu/gemm.h"
#include "ops/mesa/cpu/head.h"
#include "ops/mesa/cpu/solver.h"

namespace headwater::mesa::cpu::HW_ISA {

// A value for each pair of tokens, with a row for the writer j and a lane for the reader i.
struct Pairs {
  alignas(64) float values[kChunk][kChunk];

  HW_INLINE float* operator[](int j) { return values[j]; }
  HW_INLINE const float* operator[](int j) const { return values[j]; }
  HW_INLINE Matrix matrix() { return {values[0], kChunk}; }
};

struct Chunk {
  Chunk(const Head& owner, const Span& span, const ForwardScratch& scratch);

  // Solves (A_i + diag(lamb)) x_i = b_i, with b in solver.r and x in solver.x.
  Progress solve(Matrix a, const SolverScratch& solver, Goal goal) const;

  // o_i = C_i^T x_i, and b_i = C_i d_i.
  void read_out(Matrix c, Matrix x_t, Matrix o_t) const;
  void read_back(Matrix c, Matrix d_t, Matrix b_t) const;

  // Takes the states past the chunk. `to` may be `from`.
  void advance(const StatePair& from, const StatePair& to, const ForwardScratch& scratch) const;

  // to = e(start, end] from + L^T R, over shape.depth rows. A long sum of small terms would lose a rounding
  // to each, which the solve then multiplies by its condition number. So `lost` carries them to the next
  // call.
  void accumulate(GemmShape shape, Matrix left, Matrix right, Matrix from, Matrix to, Matrix lost) const;

  const Head& head;
  Tokens tokens;
  Pairs between;             // e(j, i], and 0 for i < j
  float from_start[kChunk];  // e(start, i]
  float to_end[kChunk];      // e(j, end]
};

// to_i = factors[i] * from_i, for kChunk rows.
void scale_rows(Matrix from, const float* factors, Matrix to, int cols);

// to = factor * from
void scale(Matrix from, float factor, Matrix to, int rows, int cols);

}  // namespace headwater::mesa::cpu::HW_ISA
