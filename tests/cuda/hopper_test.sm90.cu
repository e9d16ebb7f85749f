#include "cuda/tma.cuh"
#include "cuda/warpgroup_cases.cuh"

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

}  // namespace
}  // namespace headwater::cuda
