// The decay of a state that is updated token by token.
#pragma once

#include "cuda/activations.cuh"

namespace headwater::cuda {

// exp(g) as a sum of two terms. Rounded to one float, a decay near 1 would be off by up to 1e-7, the same way
// at every step, and a slow channel would drift. So near 1 the terms are 1 and expm1(g).
struct Decay {
  float whole;
  float rest;

  static HW_DEVICE Decay of(float g) {
    if (!(fabsf(g) < 0.25F)) return {0.0F, exp2_fast(kLog2E * g)};
    float series = 1.0F / 720;
    series = fmaf(series, g, 1.0F / 120);
    series = fmaf(series, g, 1.0F / 24);
    series = fmaf(series, g, 1.0F / 6);
    series = fmaf(series, g, 1.0F / 2);
    return {1.0F, fmaf(series * g, g, g)};
  }

  HW_DEVICE float times(float x) const { return fmaf(x, rest, x * whole); }
};

}  // namespace headwater::cuda
