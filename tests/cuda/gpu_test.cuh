// What the tests of the tile layer share: a fixture that skips without a GPU, and matrices that both sides
// see.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>

#include "cuda/launch.h"
#include "cuda/transfer.cuh"

namespace headwater::cuda {

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  }
};

class HopperTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped() && !device_info(0).hopper) GTEST_SKIP() << "no Hopper GPU";
  }
};

template <typename E>
class Matrix {
 public:
  Matrix(int rows, int columns, float fill = NAN) : rows_(rows), columns_(columns) {
    E* data = nullptr;
    check(cudaMallocManaged(&data, sizeof(E) * rows * columns), "cudaMallocManaged");
    data_.reset(data);
    std::fill_n(data, rows * columns, E(fill));
  }

  // Small whole numbers, whose sums of products are exact.
  static Matrix random(int rows, int columns) {
    static std::mt19937 generator(1);
    Matrix matrix(rows, columns);
    std::generate_n(matrix.data(), rows * columns,
                    [] { return E(static_cast<float>(generator() % 31) - 15.0F); });
    return matrix;
  }

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  E* data() const { return data_.get(); }
  float operator()(int row, int column) const { return static_cast<float>(data()[row * columns_ + column]); }

  // As the tokens of one head: every `step`th column from the first, `dim` in all.
  TokenView tokens(int dim, int step = 1) const {
    return {{data(), sizeof(E) == 2 ? DType::kBFloat16 : DType::kFloat32, {0, columns_, 0, step}}, dim};
  }
  TokenView tokens() const { return tokens(columns_); }

 private:
  struct Free {
    void operator()(E* data) const { cudaFree(data); }
  };
  int rows_, columns_;
  std::unique_ptr<E, Free> data_;
};

template <typename... Params>
void run(void (*kernel)(Params...), int threads, const std::type_identity_t<Params>&... params) {
  constexpr int kSharedBytes = 32 << 10;
  launch(kernel, {"test", 1, threads, kSharedBytes, nullptr}, params...);
  check(cudaDeviceSynchronize(), "test kernel");
}

template <typename E, typename F>
void expect_elements(const Matrix<E>& matrix, F expected, float tolerance = 0.0F) {
  for (int row = 0; row < matrix.rows(); ++row) {
    for (int column = 0; column < matrix.columns(); ++column) {
      ASSERT_NEAR(matrix(row, column), expected(row, column), tolerance) << "at " << row << ", " << column;
    }
  }
}

template <typename F>
float sum_of(int count, F term) {
  float sum = 0.0F;
  for (int i = 0; i < count; ++i) sum += term(i);
  return sum;
}

// By a whole block of kThreads.
template <int kThreads, typename AnyTile>
HW_DEVICE void fill(AnyTile& tile, const TokenView& from, int first_row = 0) {
  fetch<kThreads>(tile, window<typename AnyTile::Element>(from, {0, first_row, AnyTile::kRows}, 0));
  wait_for_copies();
  __syncthreads();
}

HW_DEVICE void spill(const Fragment& a, float* to, int stride = kFragmentSize) {
  for (int i = 0; i < Fragment::kElements; ++i) to[Fragment::row(i) * stride + Fragment::column(i)] = a[i];
}

}  // namespace headwater::cuda
