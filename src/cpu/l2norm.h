// The L2 norm of rows, for any op that fuses it. `cols` is a multiple of kLanes.
#pragma once

#include "cpu/vec.h"

namespace headwater::cpu::HW_ISA {

// y = factor * x, with factor = 1 / sqrt(x.x + epsilon)
inline void normalise(Matrix x, int rows, int cols, float* factors) {
  for (int row = 0; row < rows; ++row) {
    factors[row] = 1.0F / __builtin_sqrtf(dot(x[row], x[row], cols) + kL2NormEpsilon);
  }
  for (int row = 0; row < rows; ++row) {
    const Vec factor = splat(factors[row]);
    for (int col = 0; col < cols; col += kLanes) store(x[row] + col, factor * load(x[row] + col));
  }
}

// dx = factor * (dy - (y.dy) y)
inline void normalise_backward(Matrix y, Matrix gradient, int rows, int cols, const float* factors) {
  for (int row = 0; row < rows; ++row) {
    const float along = dot(y[row], gradient[row], cols);
    for (int col = 0; col < cols; col += kLanes) {
      store(gradient[row] + col, factors[row] * fma(-along, load(y[row] + col), load(gradient[row] + col)));
    }
  }
}

}  // namespace headwater::cpu::HW_ISA
