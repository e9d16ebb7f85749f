// KDA's gate as an op of its own. `Gate` in options.h gives the two formulas.
//
// raw is [H, K], [T, H, K] or [B, T, H, K]. Every tensor may be fp32, fp16 or bf16; the arithmetic is fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/tensor.h"

namespace headwater {

void kda_gate_forward(const Tensor& raw, const Gate& gate, const MutableTensor& out,
                      const Execution& execution);

std::size_t kda_gate_backward_workspace_bytes(const Tensor& raw, const Gate& gate);

void kda_gate_backward(const Tensor& raw, const Gate& gate, const Tensor& out_gradient,
                       const MutableTensor& raw_gradient, const GateGradients& gate_gradients,
                       const Execution& execution);

struct CumsumOptions {
  std::int64_t chunk_size = 64;      // a power of two; chunks count from each sequence's first token
  float scale = 1.0F;                // multiplies the sums
  bool reverse = false;              // sum from each token to the end of its chunk
  std::optional<Tensor> cu_seqlens;  // as in RecurrenceOptions
};

// The gate, then an inclusive sum along time that restarts at each chunk. raw is [B, T, H, K].
void kda_gate_cumsum(const Tensor& raw, const Gate& gate, const CumsumOptions& options,
                     const MutableTensor& out, const Execution& execution);

}  // namespace headwater
