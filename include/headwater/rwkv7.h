// RWKV-7: the diagonal-plus-low-rank rule under that model's names. For each sequence and head, with a K x V
// state S:
//
//   S   = diag(exp w_t) S + b_t (a_t^T S) + k_t v_t^T
//   o_t = scale * S^T r_t
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/recurrence.h"
#include "headwater/tensor.h"

namespace headwater {

// All but w share one of fp32, fp16 and bf16; w may have any of the three. K and V are 1 to 256.
struct Rwkv7Inputs {
  Tensor r;  // [B, T, H, K]
  Tensor w;  // [B, T, H, K]: log decays from 0 down to -inf
  Tensor k;  // [B, T, H, K]
  Tensor v;  // [B, T, H, V]
  Tensor a;  // [B, T, H, K]
  Tensor b;  // [B, T, H, K]
};

// What the inputs a and b hold.
enum class LowRank : std::uint8_t {
  kAb,       // the a and b of the recurrence
  kKeyRate,  // the removal key kk and the in-context rate, which stand for a = -kk and b = kk * rate
};

// The default scale is 1.
struct Rwkv7Options : RecurrenceOptions {
  LowRank low_rank = LowRank::kAb;
};

// Each has the shape and dtype of its input, and is overwritten. With kKeyRate, a is kk's and b the rate's.
struct Rwkv7Gradients {
  MutableTensor r, w, k, v, a, b;
  std::optional<MutableTensor> initial_state;
};

std::size_t rwkv7_saved_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options);
std::size_t rwkv7_forward_workspace_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options);
std::size_t rwkv7_backward_workspace_bytes(const Rwkv7Inputs& inputs, const Rwkv7Options& options,
                                           bool has_saved);

void rwkv7_forward(const Rwkv7Inputs& inputs, const Rwkv7Options& options, const RecurrenceOutputs& outputs,
                   const Execution& execution);

void rwkv7_backward(const Rwkv7Inputs& inputs, const Rwkv7Options& options,
                    const RecurrenceOutputGradients& output_gradients, const Rwkv7Gradients& gradients,
                    const Execution& execution);

}  // namespace headwater
