// Takes a case forward and backward through its op's public calls, in fp32.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpp/delta_definition.h"
#include "cpp/poisoned.h"
#include "headwater/dplr.h"
#include "headwater/gated_delta.h"
#include "headwater/kda.h"
#include "headwater/rwkv7.h"

namespace headwater::testing {

using Floats = std::vector<float>;

// Gradients of inputs that the case lacks stay empty.
struct Computed {
  Floats o, state, dq, dk, dv, dg, dbeta, da, db, d_state, d_a_log, d_dt_bias;

  bool operator==(const Computed&) const = default;
};

class DeltaCall {
 public:
  DeltaCall(const DeltaCase& call, bool save) : call_(call), save_(save) {}

  Computed compute() && {
    has_beta(call_.op) ? compute_with_beta() : compute_low_rank();
    return std::move(got_);
  }

 private:
  Tensor in(const Values& from, std::initializer_list<std::int64_t> shape) {
    return Tensor::contiguous(storage_.emplace_back(from.begin(), from.end()).data(), DType::kFloat32, shape);
  }
  Tensor key_rows(const Values& from) { return in(from, {1, shape_.tokens, shape_.key_heads, shape_.keys}); }
  Tensor value_rows(const Values& from) { return in(from, {1, shape_.tokens, shape_.heads, shape_.values}); }
  Tensor states(const Values& from) { return in(from, {1, shape_.heads, shape_.keys, shape_.values}); }

  static MutableTensor out(Floats& to, const Tensor& like) {
    to.assign(like.shape[0] * like.strides[0], NAN);
    return {to.data(), like.dtype, like.device, like.rank, like.shape, like.strides};
  }

  void compute_with_beta() {
    const auto [tokens, key_heads, heads, keys, values] = shape_;
    const bool kda = call_.op == Op::kKda;
    const KdaInputs inputs{key_rows(call_.q), key_rows(call_.k), value_rows(call_.v),
                           kda ? in(call_.g, {1, tokens, heads, keys}) : in(call_.g, {1, tokens, heads}),
                           in(call_.beta, {1, tokens, heads})};
    KdaOptions options;
    KdaGradients gradients{out(got_.dq, inputs.q), out(got_.dk, inputs.k), out(got_.dv, inputs.v),
                           out(got_.dg, inputs.g), out(got_.dbeta, inputs.beta)};
    if (call_.fused) {
      const Tensor a_log = in(call_.a_log, {heads});
      const Tensor dt_bias = kda ? in(call_.dt_bias, {heads, keys}) : in(call_.dt_bias, {heads});
      options.qk_l2norm = true;
      options.beta_activation = BetaActivation::kSigmoid;
      options.gate = Gate{a_log, dt_bias};
      gradients.gate = {out(got_.d_a_log, a_log), out(got_.d_dt_bias, dt_bias)};
    }
    if (kda) {
      run(inputs, options, gradients, kda_saved_bytes, kda_forward_workspace_bytes,
          kda_backward_workspace_bytes, kda_forward, kda_backward);
    } else {
      run(inputs, options, gradients, gated_delta_saved_bytes, gated_delta_forward_workspace_bytes,
          gated_delta_backward_workspace_bytes, gated_delta_forward, gated_delta_backward);
    }
  }

  void compute_low_rank() {
    const DplrInputs inputs{key_rows(call_.q), key_rows(call_.k), value_rows(call_.v),
                            key_rows(call_.a), key_rows(call_.b), key_rows(call_.g)};
    const auto& [q, k, v, a, b, g] = inputs;
    const DplrGradients to{out(got_.dq, q), out(got_.dk, k), out(got_.dv, v),
                           out(got_.da, a), out(got_.db, b), out(got_.dg, g)};
    if (call_.op == Op::kDplr) {
      run(inputs, DplrOptions{}, to, dplr_saved_bytes, dplr_forward_workspace_bytes,
          dplr_backward_workspace_bytes, dplr_forward, dplr_backward);
    } else {
      run(Rwkv7Inputs{q, g, k, v, a, b}, Rwkv7Options{{}, LowRank::kKeyRate},
          Rwkv7Gradients{to.q, to.g, to.k, to.v, to.a, to.b}, rwkv7_saved_bytes,
          rwkv7_forward_workspace_bytes, rwkv7_backward_workspace_bytes, rwkv7_forward, rwkv7_backward);
    }
  }

  void run(const auto& inputs, auto options, auto gradients, auto saved_bytes, auto forward_bytes,
           auto backward_bytes, auto forward, auto backward) {
    const Tensor state = states(call_.state);
    options.initial_state = state;
    options.reverse = call_.reverse;
    gradients.initial_state = out(got_.d_state, state);

    Poisoned saved_memory(saved_bytes(inputs, options));
    Poisoned forward_memory(forward_bytes(inputs, options));
    Poisoned backward_memory(backward_bytes(inputs, options, save_));
    const Buffer saved = save_ ? saved_memory.buffer() : Buffer{};
    forward(inputs, options, {out(got_.o, inputs.v), out(got_.state, state), saved},
            {forward_memory.buffer()});
    backward(inputs, options, {value_rows(call_.d_o), states(call_.d_state), saved}, gradients,
             {backward_memory.buffer()});
  }

  const DeltaCase& call_;
  const DeltaShape& shape_ = call_.shape;
  bool save_;
  std::vector<Floats> storage_;
  Computed got_;
};

inline Computed compute(const DeltaCase& call, bool save = true) { return DeltaCall(call, save).compute(); }

}  // namespace headwater::testing
