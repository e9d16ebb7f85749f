// The rules token by token, for decoding. With e = exp(g), a step is two passes over the rows of the state:
//
//            DPLR                                             the others
//   read:    u = S^T a                                        u = beta (v - S^T (e k))
//            o = scale (S^T (e q) + (q . b) u + (q . k) v)    o = scale (S^T (e q) + (q . k) u)
//   write:   S' = diag(e) S + b u^T + k v^T                   S' = diag(e) S + k u^T
#pragma once

#include "ops/delta/cpu/head.h"

namespace headwater::delta::cpu::HW_ISA {

// Any of these may be the same.
struct StepStates {
  Matrix from, to;
  Matrix next;  // only prefetched
};

// Takes a state through 1 to kChunk tokens, whose keys must have been read. Leaves O in scratch.o.
void take_steps(const Head& head, const Span& span, StepStates states, const ForwardScratch& scratch);

}  // namespace headwater::delta::cpu::HW_ISA
