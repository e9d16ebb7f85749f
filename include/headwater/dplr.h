// The diagonal-plus-low-rank rule. For each sequence and head, with a K x V state S:
//
//   S   = diag(exp g_t) S + b_t (a_t^T S) + k_t v_t^T
//   o_t = scale * S^T q_t
//
// The low-rank term reads the state before its decay. Nothing checks that a and b keep the state bounded.
#pragma once

#include <cstddef>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/recurrence.h"
#include "headwater/tensor.h"

namespace headwater {

// All but g share one of fp32, fp16 and bf16; g may have any of the three. K and V are 1 to 256.
struct DplrInputs {
  Tensor q;  // [B, T, H, K]
  Tensor k;  // [B, T, H, K]
  Tensor v;  // [B, T, H, V]
  Tensor a;  // [B, T, H, K]
  Tensor b;  // [B, T, H, K]
  Tensor g;  // [B, T, H, K]: log decays from 0 down to -inf
};

// The default scale is K^-0.5.
struct DplrOptions : RecurrenceOptions {};

// Each has the shape and dtype of its input, and is overwritten.
struct DplrGradients {
  MutableTensor q, k, v, a, b, g;
  std::optional<MutableTensor> initial_state;
};

std::size_t dplr_saved_bytes(const DplrInputs& inputs, const DplrOptions& options);
std::size_t dplr_forward_workspace_bytes(const DplrInputs& inputs, const DplrOptions& options);
std::size_t dplr_backward_workspace_bytes(const DplrInputs& inputs, const DplrOptions& options,
                                          bool has_saved);

void dplr_forward(const DplrInputs& inputs, const DplrOptions& options, const RecurrenceOutputs& outputs,
                  const Execution& execution);

void dplr_backward(const DplrInputs& inputs, const DplrOptions& options,
                   const RecurrenceOutputGradients& output_gradients, const DplrGradients& gradients,
                   const Execution& execution);

}  // namespace headwater
