// The product of two matrices that sit in cache, a register tile at a time.
//
// Elements of A are broadcast, so A may be transposed for free. Rows of B are loaded as vectors. Each sum
// runs in order of depth whatever tile it falls in, so cutting a product up does not change its bits.
#pragma once

#include "cpu/vec.h"

namespace headwater::cpu::HW_ISA {

struct Transposed {
  Matrix matrix;

  HW_INLINE float operator()(int row, int col) const { return matrix(col, row); }
};

struct GemmShape {
  int rows, cols;  // multiples of kMaxLanes
  int depth;
};

template <int kRows, int kVectors, typename Left, typename Finish>
HW_INLINE void gemm_panel(GemmShape shape, Left a, Matrix b, int col, Finish finish) {
  for (int row = 0; row < shape.rows; row += kRows) {
    Vec sums[kRows][kVectors] = {};
    for (int step = 0; step < shape.depth; ++step) {
      Vec right[kVectors];
      HW_UNROLL
      for (int j = 0; j < kVectors; ++j) right[j] = load(b[step] + (col + j * kLanes));
      HW_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vec left = splat(a(row + i, step));
        HW_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(left, right[j], sums[i][j]);
      }
    }
    HW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      HW_UNROLL
      for (int j = 0; j < kVectors; ++j) finish(row + i, col + j * kLanes, sums[i][j]);
    }
  }
}

// Hands each vector of A B to finish(row, col, vector) while it is still in a register.
template <typename Left, typename Finish>
void gemm(GemmShape shape, Left a, Matrix b, Finish finish) {
  constexpr int kRows = kRegisters / 4;
  int col = 0;
  for (; col + 2 * kLanes <= shape.cols; col += 2 * kLanes) gemm_panel<kRows, 2>(shape, a, b, col, finish);
  if constexpr (kLanes == kMaxLanes) {
    if (col < shape.cols) gemm_panel<kRows, 1>(shape, a, b, col, finish);
  }
}

// C = A B
template <typename Left>
void multiply(GemmShape shape, Left a, Matrix b, Matrix c) {
  gemm(shape, a, b, [c](int row, int col, Vec product) { store(c[row] + col, product); });
}

}  // namespace headwater::cpu::HW_ISA
