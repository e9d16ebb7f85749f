// The gated delta rule: KDA with one decay for each head. For each sequence and value head, with a K x V
// state S:
//
//   Z   = exp(g_t) S
//   S   = Z + beta_t k_t (v_t - Z^T k_t)^T
//   o_t = scale * S^T q_t
#pragma once

#include <cstddef>

#include "headwater/kda.h"

namespace headwater {

// As for KDA, except that g is [B, T, HV], and a gate's dt_bias is [HV].
using GatedDeltaInputs = KdaInputs;
using GatedDeltaOptions = KdaOptions;
using GatedDeltaGradients = KdaGradients;

std::size_t gated_delta_saved_bytes(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options);
std::size_t gated_delta_forward_workspace_bytes(const GatedDeltaInputs& inputs,
                                                const GatedDeltaOptions& options);
std::size_t gated_delta_backward_workspace_bytes(const GatedDeltaInputs& inputs,
                                                 const GatedDeltaOptions& options, bool has_saved);

void gated_delta_forward(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options,
                         const RecurrenceOutputs& outputs, const Execution& execution);

void gated_delta_backward(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options,
                          const RecurrenceOutputGradients& output_gradients,
                          const GatedDeltaGradients& gradients, const Execution& execution);

}  // namespace headwater
