// Attention's public calls.
#include <cstddef>

#include "headwater/attention.h"
#include "ops/attention/call.h"

namespace headwater {

using attention::Call;

std::size_t attention_forward_workspace_bytes(const AttentionInputs& inputs,
                                              const AttentionOptions& options) {
  return Call(inputs, options, Call::Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t attention_backward_workspace_bytes(const AttentionInputs& inputs,
                                               const AttentionOptions& options) {
  return Call(inputs, options, Call::Purpose::kSizeQuery).backward_workspace_bytes();
}

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const AttentionOutputs& outputs, const Execution& execution) {
  Call(inputs, options, Call::Purpose::kRun).forward(outputs, execution);
}

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const AttentionOutputGradients& output_gradients, const AttentionGradients& gradients,
                        const Execution& execution) {
  Call(inputs, options, Call::Purpose::kRun).backward(output_gradients, gradients, execution);
}

}  // namespace headwater
