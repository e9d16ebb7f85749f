// Short sequences go a token at a time, since a chunk costs the same however few tokens it has.
#pragma once

#include "ops/mesa/cpu/head.h"

namespace headwater::mesa::cpu::HW_ISA {

inline constexpr int kMostSingleTokens = 4;

// Takes scratch.states through the sequence. `saved_x` gets the solutions, if it has data.
void step_through(const Head& head, const Forward& results, const ForwardScratch& scratch, Matrix saved_x);

}  // namespace headwater::mesa::cpu::HW_ISA
