// Kimi Delta Attention. For each sequence and value head, with a K x V state S:
//
//   Z   = diag(exp g_t) S
//   S   = Z + beta_t k_t (v_t - Z^T k_t)^T
//   o_t = scale * S^T q_t
#pragma once

#include <cstddef>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/recurrence.h"
#include "headwater/tensor.h"

namespace headwater {

// q, k and v share one of fp32, fp16 and bf16; g and beta may each have any of the three. K and V are 1 to
// 256. Value head j uses key head j / (HV / H).
struct KdaInputs {
  Tensor q;     // [B, T, H, K]
  Tensor k;     // [B, T, H, K]
  Tensor v;     // [B, T, HV, V]
  Tensor g;     // [B, T, HV, K]: log decays from 0 down to -inf, or the raw gate if options.gate is set
  Tensor beta;  // [B, T, HV]; the forward pass also takes [B, T, HV, V]
};

// The default scale is K^-0.5.
struct KdaOptions : RecurrenceOptions {
  bool qk_l2norm = false;  // x / sqrt(sum(x^2) + 1e-6) on q and k, before the scale
  std::optional<Gate> gate;
  BetaActivation beta_activation = BetaActivation::kNone;
};

using KdaOutputs = RecurrenceOutputs;
using KdaOutputGradients = RecurrenceOutputGradients;

// Each has the shape and dtype of its input, and is overwritten.
struct KdaGradients {
  MutableTensor q, k, v, g, beta;
  std::optional<MutableTensor> initial_state;
  GateGradients gate;
};

std::size_t kda_saved_bytes(const KdaInputs& inputs, const KdaOptions& options);
std::size_t kda_forward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options);
std::size_t kda_backward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options, bool has_saved);

void kda_forward(const KdaInputs& inputs, const KdaOptions& options, const RecurrenceOutputs& outputs,
                 const Execution& execution);

void kda_backward(const KdaInputs& inputs, const KdaOptions& options,
                  const RecurrenceOutputGradients& output_gradients, const KdaGradients& gradients,
                  const Execution& execution);

}  // namespace headwater
