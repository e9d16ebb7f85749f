#include "cuda/gpu_test.cuh"
#include "cuda/lanes.cuh"
#include "ops/delta/cuda/chunked/scan/solve.cuh"

namespace headwater::cuda {
namespace {

using Fragments = GpuTest;
using Square = HalfTile<16, 16>;

// a b^T twice over, once with b from registers, and then a b.
template <typename T>
__global__ void multiply_squares(TokenView a, TokenView b, float* by_transposed, float* plain,
                                 float* on_diagonal) {
  auto& tiles = shared_memory<Square[2]>();
  fill<kWarpSize>(tiles[0], a);
  fill<kWarpSize>(tiles[1], b);
  const Left left = load<Left>(tiles[0]);
  Fragment first, second;
  multiply<T>(first, left, load<Right>(tiles[1]));
  multiply<T>(first, narrow<T>(widen<T>(left)), as_right(load<Left>(tiles[1])));
  multiply<T>(second, left, load_transposed<Right>(tiles[1]));
  spill(first, by_transposed);
  spill(second, plain);
  on_diagonal[lane_id()] = spread_diagonal(holds_diagonal() ? diagonal(second) : PerRow{});
}

template <typename T>
void expect_products() {
  const auto a = Matrix<T>::random(16, 16), b = Matrix<T>::random(16, 16);
  const Matrix<float> by_transposed(16, 16), plain(16, 16), on_diagonal(2, 16);
  run(multiply_squares<T>, kWarpSize, a.tokens(), b.tokens(), by_transposed.data(), plain.data(),
      on_diagonal.data());
  expect_elements(by_transposed,
                  [&](int i, int j) { return 2 * sum_of(16, [&](int n) { return a(i, n) * b(j, n); }); });
  expect_elements(plain, [&](int i, int j) { return sum_of(16, [&](int n) { return a(i, n) * b(n, j); }); });
  expect_elements(on_diagonal, [&](int, int j) { return plain(j, j); });
}

TEST_F(Fragments, MultiplyInBFloat16) { expect_products<bf16>(); }
TEST_F(Fragments, MultiplyInFloat16) { expect_products<fp16>(); }

__global__ void multiply_and_mask(TokenView a, TokenView b, float* below, float* up_to) {
  auto& tiles = shared_memory<Square[2]>();
  fill<kWarpSize>(tiles[0], a);
  fill<kWarpSize>(tiles[1], b);
  Fragment product;
  multiply(product, load<Left>(tiles[0]), load<Left>(tiles[1]));
  spill(below_diagonal(product), below);
  spill(up_to_diagonal(with_diagonal(product, {{1000.0F, 1000.0F}})), up_to);
}

TEST_F(Fragments, TwoLeftOperandsMultiplyAndMasksKeepTheLowerTriangle) {
  const auto a = Matrix<bf16>::random(16, 16), b = Matrix<bf16>::random(16, 16);
  const Matrix<float> below(16, 16), up_to(16, 16);
  run(multiply_and_mask, kWarpSize, a.tokens(), b.tokens(), below.data(), up_to.data());
  expect_elements(below, [&](int i, int j) {
    return j < i ? sum_of(16, [&](int n) { return a(i, n) * b(j, n); }) : 0.0F;
  });
  expect_elements(up_to, [&](int i, int j) { return i == j ? 1000.0F : below(i, j); });
}

// Whole numbers of 12 bits, which bf16 cannot hold, times ones of 4.
__global__ void multiply_split(const float* a, const float* b, float* to) {
  auto& tile = shared_memory<Split<Square>>();
  const auto read = [](const float* x) {
    return generate([&](int i) { return x[16 * Fragment::row(i) + Fragment::column(i)]; });
  };
  const auto large = [&](const float* x) { return generate([&](int i) { return 257.0F * read(x)[i]; }); };
  Fragment product;
  store(Fine::round(large(b)), tile);
  __syncwarp();
  multiply(product, narrow(read(a)), load<Right>(tile));
  __syncwarp();
  store(Fine::round(read(b)), tile);
  __syncwarp();
  multiply(product, Fine::round(large(a)), load_transposed<Right>(tile));
  spill(product, to);
}

TEST_F(Fragments, SplitOperandsKeepSixteenBits) {
  const auto a = Matrix<float>::random(16, 16), b = Matrix<float>::random(16, 16);
  const Matrix<float> to(16, 16);
  run(multiply_split, kWarpSize, a.data(), b.data(), to.data());
  expect_elements(to, [&](int i, int j) {
    return 257 * sum_of(16, [&](int n) { return a(i, n) * (b(j, n) + b(n, j)); });
  });
}

__global__ void sum_groups(float* to) {
  to[lane_id()] = sum_lanes<4>(lane_id());
  to[kWarpSize + lane_id()] = sum_lanes<8>(lane_id(), 4);
}

TEST_F(Fragments, EveryLaneGetsItsGroupsSum) {
  const Matrix<float> to(2, kWarpSize);
  run(sum_groups, kWarpSize, to.data());
  expect_elements(to, [](int row, int lane) { return row == 0 ? lane / 4 * 16 + 6 : lane % 4 * 8 + 112; });
}

__global__ void sum_along_lanes(float* to) { to[lane_id()] = running_sum_of_lanes<kWarpSize>(lane_id()); }

TEST_F(Fragments, EveryLaneGetsTheSumUpToItself) {
  const Matrix<float> to(1, kWarpSize);
  run(sum_along_lanes, kWarpSize, to.data());
  expect_elements(to, [](int, int lane) { return lane * (lane + 1) / 2; });
}

__global__ void clamp_specials(float* to) {
  to[0] = max_or_nan(opaque(-INFINITY), -128.0F);
  to[1] = max_or_nan(opaque(NAN), -128.0F);
}

TEST_F(Fragments, ClampKeepsNaN) {
  const Matrix<float> to(1, 2, 0.0F);
  run(clamp_specials, 1, to.data());
  EXPECT_EQ(to(0, 0), -128.0F);
  EXPECT_TRUE(std::isnan(to(0, 1)));
}

// Equal keys with beta 1: L is all ones below the diagonal, and its powers reach 3432.
__global__ void solve_for_equal_keys(TokenView to) {
  auto& mixer = shared_memory<delta::cuda::chunked::Mixer>();
  const Fragment minus_l =
      generate([](int i) { return Fragment::column(i) < Fragment::row(i) ? -1.0F : 0.0F; });
  const Fragment m = generate(
      [](int i) { return Fragment::column(i) <= Fragment::row(i) ? 1.0F + Fragment::row(i) : 0.0F; });
  delta::cuda::chunked::solve(minus_l, m, false, mixer);
  __syncwarp();
  write_back(mixer.matrices.high, 0, window(to, {0, 0, 32}, 0));
}

TEST_F(Fragments, SolveIsExactForEqualKeys) {
  const Matrix<bf16> to(32, 16);
  run(solve_for_equal_keys, kWarpSize, to.tokens());
  expect_elements(to, [](int i, int j) { return i < 16 ? -(i == j + 1) : (i - 16 == j) * (1 + j); });
}

}  // namespace
}  // namespace headwater::cuda
