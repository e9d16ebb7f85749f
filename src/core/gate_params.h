// The gate as kernels see it, alone or fused into another op.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace headwater {

enum class GateForm : std::uint8_t {
  kNone,      // the input is the log decay already
  kSoftplus,  // -exp(a_log) * softplus(raw + dt_bias)
  kBounded,   // lower_bound * sigmoid(exp(a_log) * (raw + dt_bias))
};

// The parameters and their gradients are indexed (0, 0, head, dim). Each may be absent and has any float
// dtype.
struct GateParams {
  GateForm form = GateForm::kNone;
  float lower_bound = 0.0F;
  View a_log;
  View dt_bias;
};

struct GateParamGradients {
  View a_log;
  View dt_bias;
};

}  // namespace headwater
