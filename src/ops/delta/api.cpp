// The delta-rule family's public calls: check everything, then hand over to the tensors' back end.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "core/checks.h"
#include "core/option_checks.h"
#include "headwater/kda.h"
#include "ops/delta/params.h"

namespace headwater {
namespace {

using delta::Problem;
using Purpose = Checker::Purpose;

constexpr std::int64_t kAny = Shape::kAny;

struct BackEnd {
  decltype(&delta::cpu::saved_bytes) saved_bytes;
  decltype(&delta::cpu::forward_workspace_bytes) forward_workspace_bytes;
  decltype(&delta::cpu::backward_workspace_bytes) backward_workspace_bytes;
  decltype(&delta::cpu::forward) forward;
  decltype(&delta::cpu::backward) backward;
};

constexpr BackEnd kCpu{delta::cpu::saved_bytes, delta::cpu::forward_workspace_bytes,
                       delta::cpu::backward_workspace_bytes, delta::cpu::forward, delta::cpu::backward};
constexpr BackEnd kCuda{delta::cuda::saved_bytes, delta::cuda::forward_workspace_bytes,
                        delta::cuda::backward_workspace_bytes, delta::cuda::forward, delta::cuda::backward};

// The checked inputs of one call. Its results are checked against them.
class KdaCall {
 public:
  KdaCall(const KdaInputs& inputs, const KdaOptions& options, Purpose purpose)
      : inputs_(inputs),
        options_(options),
        check_("kda", purpose, "q", inputs.q.device),
        back_end_(inputs.q.device.type == DeviceType::kCpu ? kCpu : kCuda) {
    problem_.device = inputs.q.device;
    check_tokens();
    check_options();
  }

  std::size_t saved_bytes() const { return problem_.beta_per_channel ? 0 : back_end_.saved_bytes(problem_); }

  std::size_t forward_workspace_bytes() const { return back_end_.forward_workspace_bytes(problem_); }

  std::size_t backward_workspace_bytes(bool has_saved) const {
    if (problem_.beta_per_channel) {
      check_.refuse("beta", describe_shape(inputs_.beta), "[B, T, HV] in the backward pass");
    }
    return back_end_.backward_workspace_bytes(problem_, has_saved && saved_bytes() > 0);
  }

  void forward(const KdaOutputs& outputs, const Execution& execution) {
    const std::size_t saved = outputs.saved.bytes > 0 ? saved_bytes() : 0;
    const delta::Forward results{
        .o = check_.output("o", outputs.o, Shape::of("[B, T, HV, V]", inputs_.v),
                           DTypes::of("v", inputs_.v.dtype)),
        .final_state = state().final_state(check_, outputs.final_state, options_.initial_state),
        .saved = saved > 0 ? outputs.saved.data : nullptr};
    check_.output("saved", outputs.saved, saved);
    check_.output("workspace", execution.workspace, forward_workspace_bytes());
    check_offsets(check_, sequences_, execution);
    back_end_.forward(problem_, results, execution);
  }

  void backward(const KdaOutputGradients& from, const KdaGradients& to, const Execution& execution) {
    const std::size_t saved = from.saved.bytes > 0 ? saved_bytes() : 0;
    const std::size_t workspace = backward_workspace_bytes(saved > 0);
    const delta::Backward gradients{
        .d_o = check_.input("o's gradient", from.o, Shape::of("[B, T, HV, V]", inputs_.v),
                            DTypes::of("v", inputs_.v.dtype)),
        .d_final_state = state().input(check_, "final_state's gradient", from.final_state),
        .saved = saved > 0 ? from.saved.data : nullptr,
        .dq = like("q's gradient", to.q, "q", inputs_.q),
        .dk = like("k's gradient", to.k, "k", inputs_.k),
        .dv = like("v's gradient", to.v, "v", inputs_.v),
        .dg = like("g's gradient", to.g, "g", inputs_.g),
        .dbeta = like("beta's gradient", to.beta, "beta", inputs_.beta),
        .d_initial_state = state().output(check_, "initial_state's gradient", to.initial_state),
        .d_gate = check_gate_gradients(check_, options_.gate.value_or(Gate{}), to.gate, problem_.key_dim)};
    check_.input("saved", from.saved, saved);
    check_.output("workspace", execution.workspace, workspace);
    check_offsets(check_, sequences_, execution);
    back_end_.backward(problem_, gradients, execution);
  }

 private:
  // q decides B, T, H and K; v decides HV and V.
  void check_tokens() {
    const auto& [q, k, v, g, beta] = inputs_;
    Problem& p = problem_;

    p.q = check_.input("q", q, {"[B, T, H, K]", {kAny, kAny, kAny, kAny}}, kAnyFloat);
    const std::int64_t batch = q.shape[0];
    const std::int64_t tokens = q.shape[1];
    p.key_heads = check_.extent("q", q, 2, "H", kMaxHeads);
    p.key_dim = check_.extent("q", q, 3, "a head size K", kMaxHeadDim);
    p.k = check_.input("k", k, Shape::of("[B, T, H, K]", q), DTypes::of("q", q.dtype));

    p.v = check_.input("v", v, {"[B, T, HV, V]", {batch, tokens, kAny, kAny}}, DTypes::of("q", q.dtype));
    p.value_heads = check_.extent("v", v, 2, "HV", kMaxHeads);
    p.value_dim = check_.extent("v", v, 3, "a head size V", kMaxHeadDim);
    if (p.value_heads % p.key_heads != 0) {
      check_.refuse("v", describe_shape(v),
                    "HV to be a multiple of q's " + std::to_string(p.key_heads) + " heads");
    }

    p.g = check_.input("g", g, {"[B, T, HV, K]", {batch, tokens, p.value_heads, p.key_dim}}, kAnyFloat);
    p.beta_per_channel = beta.rank == 4;
    const Shape beta_shape = p.beta_per_channel ? Shape::of("[B, T, HV, V]", v)
                                                : Shape("[B, T, HV]", {batch, tokens, p.value_heads});
    p.beta = check_.input("beta", beta, beta_shape, kAnyFloat);
  }

  void check_options() {
    Problem& p = problem_;
    sequences_ = check_sequences(check_, "q", inputs_.q, options_.cu_seqlens);
    p.sequences = at_least_one(sequences_);
    p.initial_state = state().input(check_, "initial_state", options_.initial_state);
    p.scale = check_scale(check_, options_.scale.value_or(static_cast<float>(1.0 / std::sqrt(p.key_dim))));
    p.qk_l2norm = options_.qk_l2norm;
    p.beta_activation = options_.beta_activation;
    if (options_.gate) p.gate = check_gate(check_, *options_.gate, p.value_heads, p.key_dim);
  }

  StateShape state() const {
    return {sequences_.count, problem_.value_heads, problem_.key_dim, problem_.value_dim,
            options_.state_layout};
  }

  View like(const char* name, const MutableTensor& result, const char* owner, const Tensor& input) {
    return check_.output(name, result, Shape::of("its input's shape", input), DTypes::of(owner, input.dtype));
  }

  const KdaInputs& inputs_;
  const KdaOptions& options_;
  Checker check_;
  const BackEnd& back_end_;
  Sequences sequences_;  // the caller's, of which there may be none
  Problem problem_;
};

}  // namespace

std::size_t kda_saved_bytes(const KdaInputs& inputs, const KdaOptions& options) {
  return KdaCall(inputs, options, Purpose::kSizeQuery).saved_bytes();
}

std::size_t kda_forward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options) {
  return KdaCall(inputs, options, Purpose::kSizeQuery).forward_workspace_bytes();
}

std::size_t kda_backward_workspace_bytes(const KdaInputs& inputs, const KdaOptions& options, bool has_saved) {
  return KdaCall(inputs, options, Purpose::kSizeQuery).backward_workspace_bytes(has_saved);
}

void kda_forward(const KdaInputs& inputs, const KdaOptions& options, const KdaOutputs& outputs,
                 const Execution& execution) {
  KdaCall(inputs, options, Purpose::kRun).forward(outputs, execution);
}

void kda_backward(const KdaInputs& inputs, const KdaOptions& options,
                  const KdaOutputGradients& output_gradients, const KdaGradients& gradients,
                  const Execution& execution) {
  KdaCall(inputs, options, Purpose::kRun).backward(output_gradients, gradients, execution);
}

}  // namespace headwater
