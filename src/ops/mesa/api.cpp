// MesaNet's public calls.
#include <cstddef>

#include "headwater/mesa.h"
#include "ops/mesa/call.h"

namespace headwater {

using mesa::Call;
using Purpose = Call::Purpose;

float solver_tolerance(const Solver& solver, DType dtype) {
  return solver.tolerance.value_or(dtype == DType::kFloat32 ? 1e-5F : 1e-3F);
}

std::size_t mesa_saved_bytes(const MesaInputs& inputs, const MesaOptions& options) {
  return Call(inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t mesa_forward_workspace_bytes(const MesaInputs& inputs, const MesaOptions& options) {
  return Call(inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t mesa_backward_workspace_bytes(const MesaInputs& inputs, const MesaOptions& options,
                                          bool has_saved) {
  return Call(inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void mesa_forward(const MesaInputs& inputs, const MesaOptions& options, const MesaOutputs& outputs,
                  const Execution& execution) {
  Call(inputs, options, Purpose::kRun).forward(outputs, execution);
}

void mesa_backward(const MesaInputs& inputs, const MesaOptions& options,
                   const MesaOutputGradients& output_gradients, const MesaGradients& gradients,
                   const Execution& execution) {
  Call(inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

}  // namespace headwater
