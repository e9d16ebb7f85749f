// The delta-rule family's public calls.
#include <cstddef>

#include "headwater/dplr.h"
#include "headwater/gated_delta.h"
#include "headwater/kda.h"
#include "headwater/rwkv7.h"
#include "ops/delta/call.h"

namespace headwater {
namespace {

using delta::Call;
using delta::Op;
using delta::Rule;
using Purpose = Call::Purpose;

constexpr Op kKda{"kda", Rule::kKda};
constexpr Op kGatedDelta{"gated_delta", Rule::kGatedDelta};
constexpr Op kDplr{"dplr", Rule::kDplr};
constexpr Op kRwkv7{"rwkv7", Rule::kDplr, "r", "w", "r's gradient", "w's gradient"};

}  // namespace

std::size_t kda_saved_bytes(const KdaInputs& inputs, const KdaOptions& options) {
  return Call(kKda, inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t kda_forward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options) {
  return Call(kKda, inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t kda_backward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options, bool has_saved) {
  return Call(kKda, inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void kda_forward(const KdaInputs& inputs, const KdaOptions& options, const RecurrenceOutputs& outputs,
                 const Execution& execution) {
  Call(kKda, inputs, options, Purpose::kRun).forward(outputs, execution);
}

void kda_backward(const KdaInputs& inputs, const KdaOptions& options,
                  const RecurrenceOutputGradients& output_gradients, const KdaGradients& gradients,
                  const Execution& execution) {
  Call(kKda, inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

std::size_t gated_delta_saved_bytes(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options) {
  return Call(kGatedDelta, inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t gated_delta_forward_workspace_bytes(const GatedDeltaInputs& inputs,
                                                const GatedDeltaOptions& options) {
  return Call(kGatedDelta, inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t gated_delta_backward_workspace_bytes(const GatedDeltaInputs& inputs,
                                                 const GatedDeltaOptions& options, bool has_saved) {
  return Call(kGatedDelta, inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void gated_delta_forward(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options,
                         const RecurrenceOutputs& outputs, const Execution& execution) {
  Call(kGatedDelta, inputs, options, Purpose::kRun).forward(outputs, execution);
}

void gated_delta_backward(const GatedDeltaInputs& inputs, const GatedDeltaOptions& options,
                          const RecurrenceOutputGradients& output_gradients,
                          const GatedDeltaGradients& gradients, const Execution& execution) {
  Call(kGatedDelta, inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

std::size_t dplr_saved_bytes(const DplrInputs& inputs, const DplrOptions& options) {
  return Call(kDplr, inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t dplr_forward_workspace_bytes(const DplrInputs& inputs, const DplrOptions& options) {
  return Call(kDplr, inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t dplr_backward_workspace_bytes(const DplrInputs& inputs, const DplrOptions& options,
                                          bool has_saved) {
  return Call(kDplr, inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void dplr_forward(const DplrInputs& inputs, const DplrOptions& options, const RecurrenceOutputs& outputs,
                  const Execution& execution) {
  Call(kDplr, inputs, options, Purpose::kRun).forward(outputs, execution);
}

void dplr_backward(const DplrInputs& inputs, const DplrOptions& options,
                   const RecurrenceOutputGradients& output_gradients, const DplrGradients& gradients,
                   const Execution& execution) {
  Call(kDplr, inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

std::size_t rwkv7_saved_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options) {
  return Call(kRwkv7, inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t rwkv7_forward_workspace_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options) {
  return Call(kRwkv7, inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t rwkv7_backward_workspace_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options,
                                           bool has_saved) {
  return Call(kRwkv7, inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void rwkv7_forward(const Rwkv7Inputs& inputs, const Rwkv7Options& options, const RecurrenceOutputs& outputs,
                   const Execution& execution) {
  Call(kRwkv7, inputs, options, Purpose::kRun).forward(outputs, execution);
}

void rwkv7_backward(const Rwkv7Inputs& inputs, const Rwkv7Options& options,
                    const RecurrenceOutputGradients& output_gradients, const Rwkv7Gradients& gradients,
                    const Execution& execution) {
  Call(kRwkv7, inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

}  // namespace headwater
