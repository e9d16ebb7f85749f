// The gradients of the gate's parameters, which are sums over all tokens.
//
// The tokens are cut into parts by shape alone. Each part is summed by one task, and the parts are added in
// order, so the result does not depend on the threads.
#pragma once

#include <cstdint>

#include "core/gate_params.h"
#include "core/workspace.h"

namespace headwater::cpu {

// The sums of one part and one head.
struct HeadSums {
  double* a_log;    // one
  double* dt_bias;  // one for each channel
};

class GateSums {
 public:
  GateSums(Arena& arena, std::int64_t parts, int heads, int dim);

  // Zeros the sums of one part and head. Each must be started before finish().
  HeadSums start(std::int64_t part, int head) const;

  void finish(const GateParamGradients& gradients) const;

 private:
  double* row(std::int64_t part, int head) const { return sums_ + (part * heads_ + head) * (dim_ + 1); }

  std::int64_t parts_;
  int heads_;
  int dim_;
  double* sums_;
};

}  // namespace headwater::cpu
