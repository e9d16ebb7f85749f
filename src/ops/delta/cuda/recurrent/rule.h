// The rules for which the recurrent kernels are compiled, and the forms in which their inputs come.
#pragma once

#include <type_traits>

#include "core/view.h"
#include "ops/delta/params.h"

namespace headwater::delta::cuda::recurrent {

// Calls `function` with the problem's rule as a constant. The gated delta rule runs as KDA, since a stride of
// 0 repeats its gate for every key; it differs only in where the gate's gradient goes.
template <typename Function>
void with_rule(const Problem& p, Function function) {
  if (p.rule == Rule::kDplr) {
    function(std::integral_constant<Rule, Rule::kDplr>{});
  } else {
    function(std::integral_constant<Rule, Rule::kKda>{});
  }
}

// One channel of DPLR's a and b.
struct LowRank {
  float a;
  float b;

  // From what Problem::a and Problem::b hold.
  static HW_HOST_DEVICE LowRank of(bool key_rate, float given_a, float given_b) {
    return key_rate ? LowRank{-given_a, given_a * given_b} : LowRank{given_a, given_b};
  }

  // From the gradients of a and b, to those of what Problem::a and Problem::b hold.
  static HW_HOST_DEVICE LowRank gradient(bool key_rate, float given_a, float given_b, LowRank d) {
    return key_rate ? LowRank{d.b * given_b - d.a, d.b * given_a} : d;
  }
};

}  // namespace headwater::delta::cuda::recurrent
