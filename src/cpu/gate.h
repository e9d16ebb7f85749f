// The gate of one head, for any op that fuses it. With x = raw + dt_bias and rate = exp(A_log):
//
//   form       g                          dg/dx                             dg/dA_log
//   softplus   -rate * softplus(x)        -rate * sigmoid(x)                g
//   bounded    bound * sigmoid(rate * x)  bound * rate * sigmoid'(rate * x)  x * dg/dx
#pragma once

#include "core/gate_params.h"
#include "cpu/gate_sums.h"
#include "cpu/matrix.h"

namespace headwater::cpu::HW_ISA {

class HeadGate {
 public:
  // Serves `channels` channels from `first` on; at most kMaxHeadDim.
  HeadGate(const GateParams& params, int head, int first, int channels);

  // Turns raw values into log decays, in place.
  void apply(Matrix values, int rows) const;

  // Turns the gradient of the log decays into that of `raw`, in place, and adds to the parameters' sums.
  void backward(Matrix raw, Matrix gradient, int rows, HeadSums sums) const;

 private:
  GateForm form_;
  float bound_;
  float rate_ = 1.0F;
  int first_;
  int channels_;
  float bias_[kMaxHeadDim] = {};
};

}  // namespace headwater::cpu::HW_ISA
