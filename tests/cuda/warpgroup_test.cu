#include "cuda/warpgroup_cases.cuh"

namespace headwater::cuda {
namespace {

using Portable = GpuTest;

TEST_F(Portable, WarpgroupProducts) { expect_warpgroup_products(); }
TEST_F(Portable, BarriersOrderAHandOver) { expect_ordered_hand_over(); }

}  // namespace
}  // namespace headwater::cuda
