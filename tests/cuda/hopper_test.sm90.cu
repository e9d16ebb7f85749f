#include "cuda/tma.cuh"
#include "cuda/warpgroup_cases.cuh"
#include "cuda/wgmma.cuh"

namespace headwater::cuda {
namespace {

using Hopper = HopperTest;

TEST_F(Hopper, WarpgroupProducts) { expect_warpgroup_products(); }
TEST_F(Hopper, BarriersOrderAHandOver) { expect_ordered_hand_over(); }

template <typename E>
__global__ void copy_box(const __grid_constant__ CUtensorMap map, Corner corner, E* to) {
  using Box = Tile<E, kBoxTokens, kBoxRowBytes / sizeof(E)>;
  struct Shared {
    Box box;
    Barrier loaded;
  };
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.loaded.init(1);
  __syncthreads();
  if (elect_one()) {
    expect_boxes(shared.loaded, 1);
    fetch_box(&shared.box, map, corner, shared.loaded);
  }
  shared.loaded.arrive();
  shared.loaded.wait(0);
  for (int i = lane_id(); i < Box::kRows * Box::kColumns; i += kWarpSize) {
    to[i] = shared.box.at(i / Box::kColumns, i % Box::kColumns);
  }
}

template <typename E>
void expect_box() {
  const auto from = Matrix<E>::random(21, 96);
  const Matrix<E> to(kBoxTokens, kBoxRowBytes / sizeof(E));
  const TokenView tensor = from.tokens(88);
  ASSERT_TRUE(fits_tensor_map(tensor));
  run(copy_box<E>, kWarpSize, make_tensor_map(tensor, {.batch = 1, .tokens = 21}, 1), {0, 9, 0, 64},
      to.data());
  expect_elements(to, [&](int i, int j) { return 9 + i < 21 && 64 + j < 88 ? from(9 + i, 64 + j) : 0.0F; });
}

TEST_F(Hopper, BoxesArriveAsTilesPaddedWithZeros) {
  expect_box<bf16>();
  expect_box<float>();
}

template <int kRows, int kColumns>
HW_DEVICE void fetch_all(WideTile<kRows, kColumns>& tile, const RaggedMap& map, int token, int count,
                         Barrier& loaded) {
  if (threadIdx.x == 0) loaded.init_for_threads(1);
  __syncthreads();
  if (threadIdx.x == 0) {
    fetch_tokens(tile, map, {0, token, 0, 0}, count, loaded);
    loaded.arrive();
  }
  loaded.wait(0);
  __syncthreads();
}

constexpr int kWide = 128;

__global__ void copy_tokens(const __grid_constant__ RaggedMap map, int token, int count, bf16* to) {
  struct Shared {
    WideTile<16, kWide> tile;
    Barrier loaded;
  };
  auto& shared = shared_memory<Shared>();
  fetch_all(shared.tile, map, token, count, shared.loaded);
  for (int i = lane_id(); i < 16 * kWide; i += kWarpSize)
    to[i] = __ushort_as_bfloat16(shared.tile.panels[i % kWide / kPanelWidth].at(i / kWide, i % kPanelWidth));
}

TEST_F(Hopper, RaggedBoxesEndAtAnyToken) {
  const auto from = Matrix<bf16>::random(21, 96);
  const RaggedMap map = make_ragged_map(from.tokens(88), {1, 21}, 1, 16);
  for (const int token : {0, 5}) {
    for (const int count : {0, 1, 7, 16}) {
      const Matrix<bf16> to(16, kWide);
      run(copy_tokens, kWarpSize, map, token, count, to.data());
      expect_elements(to, [&](int i, int j) { return i < count && j < 88 ? from(token + i, j) : 0.0F; });
    }
  }
}

// s = a b^T, and then o = (the signs of s) b.
__global__ void multiply_twice(const __grid_constant__ RaggedMap a, const __grid_constant__ RaggedMap b,
                               float* s, float* o) {
  struct Shared {
    WideTile<64, kWide> a;
    WideTile<48, kWide> b;
    Barrier loaded[2];
  };
  auto& shared = shared_memory<Shared>();
  fetch_all(shared.a, a, 0, 64, shared.loaded[0]);
  fetch_all(shared.b, b, 0, 48, shared.loaded[1]);

  Fragment products[3];
  begin_products(products);
  multiply_rows<bf16>(products, shared.a, 0, shared.b);
  commit_products();
  finish_products(products);

  Left signs[3];
  for (int n = 0; n < 3; ++n) {
    spill(products[n], s + kFragmentSize * (warp_id() * 48 + n), 48);
    signs[n] = narrow(generate([&](int i) { return products[n][i] < 0.0F ? -1.0F : 1.0F; }));
  }
  Fragment sums[kWide / kFragmentSize];
  begin_products(sums);
  multiply_columns<bf16>(sums, signs, shared.b);
  commit_products();
  finish_products(sums);
  for (int n = 0; n < kWide / kFragmentSize; ++n)
    spill(sums[n], o + kFragmentSize * (warp_id() * kWide + n), kWide);
}

TEST_F(Hopper, WideTilesMultiplyAlongEitherAxis) {
  const auto a = Matrix<bf16>::random(64, kWide);
  const auto b = Matrix<bf16>::random(48, kWide);
  const Matrix<float> s(64, 48);
  const Matrix<float> o(64, kWide);
  run(multiply_twice, kWarpgroupSize, make_ragged_map(a.tokens(), {1, 64}, 1, 64),
      make_ragged_map(b.tokens(), {1, 48}, 1, 48), s.data(), o.data());
  expect_elements(s, [&](int i, int j) { return sum_of(kWide, [&](int c) { return a(i, c) * b(j, c); }); });
  expect_elements(o, [&](int i, int j) {
    return sum_of(48, [&](int k) { return s(i, k) < 0.0F ? -b(k, j) : b(k, j); });
  });
}

}  // namespace
}  // namespace headwater::cuda
