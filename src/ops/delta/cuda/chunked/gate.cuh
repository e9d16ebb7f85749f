// From the raw gate to a token's log decay in bits.
//
// These are the gates of cuda/activations.cuh with their constants folded for base 2, and with the precision
// that 16-bit operands can use. They are a third of the work of preparing a chunk.
#pragma once

#include "ops/delta/cuda/chunked/decay.cuh"

namespace headwater::delta::cuda::chunked {

// Calls f with the form as a constant, so that an unrolled loop in it holds no branch.
template <typename F>
HW_DEVICE void with_gate_form(GateForm form, F f) {
  if (form == GateForm::kSoftplus) {
    f(GateForm::kSoftplus);
  } else if (form == GateForm::kBounded) {
    f(GateForm::kBounded);
  } else {
    f(GateForm::kNone);
  }
}

struct LogDecay {
  float bits;
  GateGradient slope;  // of the natural log decay
};

// One channel. The default is for padding, which does not decay.
struct alignas(16) ChannelGate {
  static constexpr float kHuge = 0x1p120F;

  float bias = 0.0F;
  float gain = 0.0F;
  float weight = 0.0F;
  float per_weight = -kHuge;  // saves the bounded gate a multiplication

  // Its `bits` are `factor` times their size.
  static HW_DEVICE ChannelGate load(const GateParams& gate, int head, int channel, float factor = 1.0F) {
    const auto [rate, bias] = GateChannel::load(gate, head, channel);
    const auto finite = [](float negative) { return max_or_nan(negative, -FLT_MAX); };
    if (gate.form == GateForm::kSoftplus) return {.bias = kLog2E * bias, .weight = finite(-factor * rate)};
    if (gate.form == GateForm::kNone) return {.weight = factor * kLog2E};
    const float weight = finite(factor * kLog2E * gate.lower_bound);
    return {bias, finite(-kLog2E * rate), weight, -reciprocal(fminf(fmaxf(-weight, 1.0F / kHuge), kHuge))};
  }

  HW_DEVICE LogDecay unclamped(GateForm form, float raw) const {
    return form == GateForm::kSoftplus  ? unbounded(raw)
           : form == GateForm::kBounded ? bounded(raw)
                                        : LogDecay{weight * raw, {1.0F, 0.0F}};
  }

  // Where the decay underflows its slopes are zero, so that rounding in its gradient goes no further.
  HW_DEVICE LogDecay operator()(GateForm form, float raw) const {
    const LogDecay decay = unclamped(form, raw);
    return {max_or_nan(decay.bits, kSteepest), decay.bits <= kSteepest ? GateGradient{} : decay.slope};
  }

 private:
  // The polynomial is log2(1 + e) / e on [0, 1] to within 7e-5, and exact at 0.
  HW_DEVICE LogDecay unbounded(float raw) const {
    const float x = fmaf(raw, kLog2E, bias);
    const float e = exp2_fast(-fabsf(x));
    const float p =
        fmaf(fmaf(fmaf(fmaf(0.06218713F, e, -0.23279416F), e, 0.44611524F), e, -0.71813654F), e, kLog2E);
    const float bits = weight * fmaf(p, e, fmaxf(x, 0.0F));
    return {bits, {weight * (x > 0.0F ? 1.0F : e) * reciprocal(1.0F + e), kLn2 * bits}};
  }

  HW_DEVICE LogDecay bounded(float raw) const {
    const float x = raw + bias;
    const float e = exp2_fast(gain * x);
    const float bits = reciprocal(fmaf(e, per_weight, per_weight));
    const float s = bits * per_weight;               // the sigmoid
    const float rest = e < 1.0F ? e * s : 1.0F - s;  // 1 - s, without cancellation or inf x 0
    const float slope = s * rest * (-kLn2 * gain) * (kLn2 * weight);
    return {bits, {slope, slope == 0.0F ? 0.0F : slope * x}};
  }
};

// A head's channels, in shared memory. Their log decays are kFactor times their size.
template <int kChannels, int kFactor = 1>
struct GateTable {
  ChannelGate channels[kChannels];

  // By `threads` threads, with a barrier before the first use.
  HW_DEVICE void fill(const Problem& problem, int head, int thread, int threads) {
    const int padded_dim = min(padded_key_dim(problem.key_dim), kChannels);
#pragma unroll 1
    for (int channel = thread; channel < padded_dim; channel += threads) {
      channels[channel] =
          channel < problem.key_dim ? ChannelGate::load(problem.gate, head, channel, kFactor) : ChannelGate{};
    }
  }
};

}  // namespace headwater::delta::cuda::chunked
