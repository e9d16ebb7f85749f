// The rules token by token, for decoding. With e = exp(g), a step is two passes over the rows of the state:
//
//            DPLR                                             the others
//   read:    u = S^T a                                        u = beta (v - S^T (e k))
//            o = scale (S^T (e q) + (q . b) u + (q . k) v)    o = scale (S^T (e q) + (q . k) u)
//   write:   S' = diag(e) S + b u^T + k v^T                   S' = diag(e) S + k u^T
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

// Takes the state `from` through 1 to kChunk tokens into `to`, which may be the same. Their keys must have
// been read. Leaves O in scratch.o.
void take_steps(const Head& head, const Span& span, Matrix from, Matrix to, const ForwardScratch& scratch);

}  // namespace headwater::delta::cpu::HW_ISA
