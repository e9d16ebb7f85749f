// The delta rule token by token, for decoding. With a = exp(g), a step is two passes over the rows of the
// state:
//
//   read:    u = beta (v - S^T (a k))      o = scale (S^T (a q) + (q . k) u)
//   write:   S' = diag(a) S + k u^T
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

// Takes the state `from` through 1 to kChunk tokens into `to`, which may be the same. Leaves O in
// scratch.reads.
void take_steps(const Head& head, const Span& span, Matrix from, Matrix to, const ForwardScratch& scratch);

}  // namespace headwater::delta::cpu::HW_ISA
