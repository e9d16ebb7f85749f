// What turns scores into weights, in attention and in the merge of its parts.
#pragma once

#include "cpu/math.h"

namespace headwater::attention::cpu::HW_ISA {

using namespace headwater::cpu::HW_ISA;  // NOLINT(google-build-using-namespace): the SIMD layer

inline constexpr float kInfinity = __builtin_inff();

// What to subtract from a row's scores, given their peak or their lse. If that is -inf then so are they all,
// and the weights must come out as 0.
HW_INLINE float origin(float level) { return level == -kInfinity ? 0.0F : level; }

}  // namespace headwater::attention::cpu::HW_ISA
