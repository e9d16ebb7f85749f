// The special-function unit's approximations, and the activations that kernels build on them. Each is good
// to about 1e-6, relative, far into its tails, and is right at both infinities.
#pragma once

#include <cfloat>

#include "core/gate_params.h"
#include "cuda/scalar.cuh"
#include "headwater/options.h"

namespace headwater::cuda {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

HW_DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

HW_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike sqrtf and rsqrtf, these two have no slow path: a subnormal counts as 0.
HW_DEVICE float root(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

HW_DEVICE float inverse_root(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The exception here: it has about 11 good bits.
HW_DEVICE float tanh_fast(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// tanh.approx would save an instruction, but its error is absolute and swamps the lower tail.
HW_DEVICE float sigmoid(float x) { return reciprocal(1.0F + exp2_fast(-kLog2E * x)); }

// s (1 - s), without the cancellation in the upper tail.
HW_DEVICE float sigmoid_slope(float x) {
  const float e = exp2_fast(-kLog2E * fabsf(x));
  const float s = reciprocal(1.0F + e);
  return e * s * s;
}

// max(x, 0) + log1p(e) with e = exp(-|x|). The polynomial is the minimax fit of log1p(e) / e on [0, 1], off
// by 2.2e-7; lg2.approx(1 + e) would lose a small e altogether.
HW_DEVICE float softplus(float x) {
  const float e = exp2_fast(-kLog2E * fabsf(x));
  float p = -0.00877895611F;
  p = fmaf(p, e, 0.0449866431F);
  p = fmaf(p, e, -0.10902291F);
  p = fmaf(p, e, 0.178472081F);
  p = fmaf(p, e, -0.24536866F);
  p = fmaf(p, e, 0.332840638F);
  p = fmaf(p, e, -0.499981803F);
  p = fmaf(p, e, 1.0F);
  return fmaf(p, e, fmaxf(x, 0.0F));
}

HW_DEVICE float activate_beta(float raw, BetaActivation activation) {
  if (activation == BetaActivation::kNone) return raw;
  return (activation == BetaActivation::kDoubleSigmoid ? 2.0F : 1.0F) * sigmoid(raw);
}

HW_DEVICE float beta_slope(float raw, BetaActivation activation) {
  if (activation == BetaActivation::kNone) return 1.0F;
  return (activation == BetaActivation::kDoubleSigmoid ? 2.0F : 1.0F) * sigmoid_slope(raw);
}

// One token's share of the gradients of one gate channel. dt_bias's share equals the raw gate's.
struct GateGradient {
  float raw;
  float a_log;
};

// The parameters of one channel of a gate. The form is an argument so that a kernel can fix it at compile
// time.
struct GateChannel {
  float rate = 1.0F;  // exp(a_log)
  float bias = 0.0F;

  // Kept finite and above zero, so that no product with it is 0 x inf. A NaN stays one.
  static HW_DEVICE float rate_of(float a_log) {
    const float rate = exp2_fast(kLog2E * a_log);
    if (rate < FLT_MIN) return FLT_MIN;
    return rate > FLT_MAX ? FLT_MAX : rate;
  }

  static HW_DEVICE float load_rate(const GateParams& gate, int head) {
    if (!gate.a_log) return 1.0F;
    return rate_of(load_float(gate.a_log, gate.a_log.offset(0, 0, head)));
  }

  static HW_DEVICE GateChannel load(const GateParams& gate, int head, int channel) {
    return {load_rate(gate, head),
            gate.dt_bias ? load_float(gate.dt_bias, gate.dt_bias.offset(0, 0, head, channel)) : 0.0F};
  }

  HW_DEVICE float log_decay(GateForm form, float lower_bound, float raw) const {
    if (form == GateForm::kNone) return raw;
    const float x = raw + bias;
    return form == GateForm::kSoftplus ? -rate * softplus(x) : lower_bound * sigmoid(rate * x);
  }

  // From the log decay's gradient. The selections keep a zero from meeting an infinite raw gate.
  HW_DEVICE GateGradient gradient(GateForm form, float lower_bound, float raw, float d_log_decay) const {
    if (form == GateForm::kNone) return {d_log_decay, 0.0F};
    const float x = raw + bias;
    if (form == GateForm::kSoftplus) {
      return {d_log_decay * (-rate * sigmoid(x)),
              d_log_decay == 0.0F ? 0.0F : d_log_decay * (-rate * softplus(x))};
    }
    const float logit = rate * x;
    const float d_logit = d_log_decay * lower_bound * sigmoid_slope(logit);
    return {d_logit * rate, d_logit == 0.0F ? 0.0F : d_logit * logit};
  }
};

}  // namespace headwater::cuda
