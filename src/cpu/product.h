// Products of matrices with any number of rows, on the largest tiles that the registers hold.
//
// As in gemm.h, each sum runs in order of depth, so an element's bits do not depend on the shape round it.
// Each product keeps memory busy with `upcoming`.
#pragma once

#include "cpu/gemm.h"

namespace headwater::cpu::HW_ISA {

struct ProductShape {
  int rows;
  int cols;  // a multiple of kMaxLanes
  int depth;
};

// C = factor * A B
void set_product(ProductShape shape, float factor, Matrix a, Matrix b, Matrix c, Prefetcher& upcoming);

// C += A B
void add_product(ProductShape shape, Matrix a, Matrix b, Matrix c, Prefetcher& upcoming);
void add_product(ProductShape shape, Transposed a, Matrix b, Matrix c, Prefetcher& upcoming);

}  // namespace headwater::cpu::HW_ISA
