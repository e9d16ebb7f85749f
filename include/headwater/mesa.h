// MesaNet: each token reads out the ridge regression of the values on the keys so far. For each sequence and
// head, with a symmetric K x K state A and a K x V state C:
//
//   A   = exp(g_t) A + beta_t k_t k_t^T
//   C   = exp(g_t) C + beta_t k_t v_t^T
//   o_t = C^T (A + diag(lamb))^-1 (scale * q_t)
//
// The system is solved by conjugate gradients. The backward pass solves one more, and gives the gradients of
// the exact solution.
#pragma once

#include <cstddef>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/tensor.h"

namespace headwater {

struct MesaInputs {
  Tensor q;     // [B, T, H, K]
  Tensor k;     // [B, T, H, K]
  Tensor v;     // [B, T, H, V]
  Tensor g;     // [B, T, H]: log decays, or the raw gate
  Tensor beta;  // [B, T, H]: not negative, once activated
  Tensor lamb;  // [H, K]: positive
};

// Both are fp32, or in a pool may both be bf16.
template <typename AnyTensor>
struct BasicMesaState {
  AnyTensor key_key;    // [N, H, K, K]
  AnyTensor key_value;  // [N, H, K, V], or [N, H, V, K] by the layout
};

using MesaState = BasicMesaState<Tensor>;
using MutableMesaState = BasicMesaState<MutableTensor>;
using MesaCheckpoints = BasicCheckpoints<MutableMesaState>;
using MesaStatePool = BasicStatePool<MutableMesaState>;

// A token's solve stops once its residual is at most `tolerance` times its right-hand side, in norm.
struct Solver {
  int max_steps = 100;
  // By default 1e-5 in fp32, and 1e-3 otherwise. With 0 it takes every step, unless it is exact sooner.
  std::optional<float> tolerance;
};

struct MesaOptions {
  std::optional<float> scale;              // 1 by default
  std::optional<MesaState> initial_state;  // absent counts as zeros
  StateLayout state_layout = StateLayout::kKeyValue;
  std::optional<Tensor> cu_seqlens;   // as in RecurrenceOptions
  bool reverse = false;               // likewise
  std::optional<MesaStatePool> pool;  // likewise

  bool qk_l2norm = false;    // divides q and k by sqrt(sum(x^2) + 1e-6)
  std::optional<Gate> gate;  // its dt_bias is [H]
  BetaActivation beta_activation = BetaActivation::kNone;
  Solver solver;
};

// How each token's solve went. Both are [B, T, H], and zero outside the sequences.
struct SolverReport {
  MutableTensor steps;      // int32
  MutableTensor residuals;  // fp32, relative, as the solver tracks them: converged if at most the tolerance
};

struct MesaOutputs {
  MutableTensor o;                              // v's shape and dtype
  std::optional<MutableMesaState> final_state;  // may be the very same views as the initial state
  std::optional<SolverReport> report;
  Buffer saved;  // mesa_saved_bytes, to spare the backward pass a solve; or empty
};

struct MesaOutputGradients {
  Tensor o;
  std::optional<Tensor> final_key_key;  // absent counts as zeros; only its symmetric part matters
  std::optional<Tensor> final_key_value;
  Buffer saved;  // what the forward pass filled, under the same settings; or empty
};

// Each has the shape and dtype of the tensor that it is the gradient of.
struct MesaGradients {
  MutableTensor q, k, v, g, beta, lamb;
  std::optional<MutableMesaState> initial_state;  // key_key's is symmetric
  GateGradients gate;
};

// The tolerance that a call with this solver and dtype uses.
float solver_tolerance(const Solver& solver, DType dtype);

std::size_t mesa_saved_bytes(const MesaInputs& inputs, const MesaOptions& options);
std::size_t mesa_forward_workspace_bytes(const MesaInputs& inputs, const MesaOptions& options);
std::size_t mesa_backward_workspace_bytes(const MesaInputs& inputs, const MesaOptions& options,
                                          bool has_saved);

void mesa_forward(const MesaInputs& inputs, const MesaOptions& options, const MesaOutputs& outputs,
                  const Execution& execution);

void mesa_backward(const MesaInputs& inputs, const MesaOptions& options,
                   const MesaOutputGradients& output_gradients, const MesaGradients& gradients,
                   const Execution& execution);

}  // namespace headwater
