#include "cpu/gate.h"

#include "cpu/copy.h"
#include "cpu/math.h"

namespace headwater::cpu::HW_ISA {
namespace {

// A saturated gate has an infinite value or input and no gradient, and must add nothing to a sum.
HW_INLINE Vec weigh(Vec weight, Vec x) { return weight == 0.0F ? Vec{} : weight * x; }

}  // namespace

HeadGate::HeadGate(const GateParams& params, int head, int first, int channels)
    : form_(params.form), bound_(params.lower_bound), first_(first), channels_(channels) {
  if (params.a_log) {
    float a_log[kMaxLanes] = {};
    read(token_rows(params.a_log, {0, 0, 1}, head, 1), {a_log, 0});
    // A finite, non-zero rate cannot meet the other factor as 0 * inf.
    rate_ = exp(at_most(at_least(splat(a_log[0]), -87.0F), 88.0F))[0];
  }
  if (params.dt_bias) {
    read(token_rows(params.dt_bias, {0, 0, 1}, head, first + channels).columns(first, channels), {bias_, 0});
  }
}

void HeadGate::apply(Matrix values, int rows) const {
  if (form_ == GateForm::kNone) return;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < channels_; col += kLanes) {
      const Vec x = load(values[row] + col) + load(bias_ + col);
      store(values[row] + col,
            form_ == GateForm::kSoftplus ? -rate_ * softplus(x) : bound_ * sigmoid(rate_ * x));
    }
  }
}

void HeadGate::backward(Matrix raw, Matrix gradient, int rows, HeadSums sums) const {
  double d_a_log_total = 0.0;
  for (int col = 0; col < channels_; col += kLanes) {
    Vec d_bias{};
    Vec d_a_log{};
    for (int row = 0; row < rows; ++row) {
      const Vec x = load(raw[row] + col) + load(bias_ + col);
      const Vec dg = load(gradient[row] + col);
      Vec dx;
      if (form_ == GateForm::kSoftplus) {
        dx = dg * (-rate_ * sigmoid(x));
        d_a_log += weigh(dg, -rate_ * softplus(x));
      } else {
        dx = dg * bound_ * (rate_ * sigmoid_slope(rate_ * x));
        d_a_log += weigh(dx, x);
      }
      d_bias += dx;
      store(gradient[row] + col, dx);
    }
    for (int lane = 0; lane < kLanes && col + lane < channels_; ++lane) {
      sums.dt_bias[first_ + col + lane] += d_bias[lane];
      d_a_log_total += d_a_log[lane];
    }
  }
  *sums.a_log += d_a_log_total;
}

}  // namespace headwater::cpu::HW_ISA
