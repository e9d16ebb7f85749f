// The tests that the Hopper and the portable forms of the warpgroup layer must both pass.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/gpu_test.cuh"
#include "cuda/warpgroup.cuh"

namespace headwater::cuda {
namespace {

// With a of 64 x 16 and b of 32 x 64: a times the transposes of b's columns 48 on, and times b's second
// strip.
__global__ void multiply_strips(TokenView a, TokenView b, float* by_one, float* by_two, float* plain) {
  struct Shared {
    Strip b[2];
    HalfTile<64, 16> a;
  };
  auto& shared = shared_memory<Shared>();
  fill<kWarpgroupSize>(shared.a, a);
  fill<kWarpgroupSize>(shared.b[0], b);
  fill<kWarpgroupSize>(shared.b[1], b, 16);
  publish_to_products();
  __syncthreads();

  const int row = 16 * warp_id();
  const Left left = load<Left>(shared.a, row);
  Fragment one[1], two[2], four[4];
  const auto product = [](auto& results, auto issue) {
    begin_products(results);
    issue();
    commit_products();
    finish_products(results);
  };
  product(one, [&] { multiply_by_transposed(one, left, shared.b, 48); });
  product(two, [&] { multiply_by_transposed(two, left, shared.b, 48); });
  product(four, [&] { multiply_by(four, left, shared.b[1]); });
  spill(one[0], by_one + row * 16, 16);
  for (int n = 0; n < 2; ++n) spill(two[n], by_two + row * 32 + 16 * n, 32);
  for (int n = 0; n < 4; ++n) spill(four[n], plain + row * 64 + 16 * n, 64);
}

void expect_warpgroup_products() {
  const auto a = Matrix<bf16>::random(64, 16), b = Matrix<bf16>::random(32, 64);
  const Matrix<float> by_one(64, 16), by_two(64, 32), plain(64, 64);
  run(multiply_strips, kWarpgroupSize, a.tokens(), b.tokens(), by_one.data(), by_two.data(), plain.data());
  const auto by_transposed = [&](int i, int j) {
    return sum_of(16, [&](int n) { return a(i, n) * b(j, 48 + n); });
  };
  expect_elements(by_one, by_transposed);
  expect_elements(by_two, by_transposed);
  expect_elements(plain,
                  [&](int i, int j) { return sum_of(16, [&](int n) { return a(i, n) * b(16 + n, j); }); });
}

constexpr int kRounds = 100;

// The first warp writes one round after another into the same place, and two others copy each out.
__global__ void hand_over(float* to) {
  struct Shared {
    float values[kWarpSize];
    Barrier ready, consumed;
  };
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.ready.init(1);
    shared.consumed.init(2);
  }
  __syncthreads();
  for (int round = 0; round < kRounds; ++round) {
    if (threadIdx.x < kWarpSize) {
      if (round > 0) shared.consumed.wait(round - 1);
      shared.values[lane_id()] = round * kWarpSize + lane_id();
      shared.ready.arrive();
    } else {
      shared.ready.wait(round);
      to[round * 2 * kWarpSize + threadIdx.x - kWarpSize] = shared.values[lane_id()];
      shared.consumed.arrive();
    }
  }
}

void expect_ordered_hand_over() {
  const Matrix<float> to(kRounds, 2 * kWarpSize);
  run(hand_over, 3 * kWarpSize, to.data());
  expect_elements(to, [](int round, int thread) { return round * kWarpSize + thread % kWarpSize; });
}

}  // namespace
}  // namespace headwater::cuda
