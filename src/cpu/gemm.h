// The product of two matrices that sit in cache, a register tile at a time.
//
// Elements of A are broadcast, so A may be transposed for free. Rows of B are loaded as vectors. Each sum
// runs in order of depth whatever tile it falls in, so cutting a product up does not change its bits.
#pragma once

#include "cpu/prefetch.h"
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
HW_INLINE void gemm_tile(int row, int col, int depth, Left a, Matrix b, Finish finish) {
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (int step = 0; step < depth; ++step) {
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

// Hands each vector of A B to finish(row, col, vector) while it is still in a register, and keeps memory busy
// with `upcoming` meanwhile.
template <typename Left, typename Finish>
void gemm(GemmShape shape, Left a, Matrix b, Prefetcher& upcoming, Finish finish) {
  constexpr int kRows = kRegisters / 4;
  constexpr int kCols = 2 * kLanes;
  constexpr int kLinesPerTile = kRows * kCols / 16;

  // The larger operand streams past once, while the smaller stays in the first-level cache.
  const int panel = shape.cols > shape.rows ? kCols : shape.cols;
  for (int first = 0; first < shape.cols; first += panel) {
    for (int row = 0; row < shape.rows; row += kRows) {
      for (int col = first; col < first + panel; col += kCols) {
        upcoming.fetch(kLinesPerTile);
        if (kCols <= kMaxLanes || col + kCols <= shape.cols) {
          gemm_tile<kRows, 2>(row, col, shape.depth, a, b, finish);
        } else {
          gemm_tile<kRows, 1>(row, col, shape.depth, a, b, finish);
        }
      }
    }
  }
}

// C = A B
template <typename Left>
void multiply(GemmShape shape, Left a, Matrix b, Matrix c, Prefetcher& upcoming) {
  gemm(shape, a, b, upcoming, [c](int row, int col, Vec product) { store(c[row] + col, product); });
}

}  // namespace headwater::cpu::HW_ISA
