#include "ops/delta/cuda/chunked/segments.h"

#include <gtest/gtest.h>

namespace headwater::delta::cuda::chunked {
namespace {

constexpr int kMultiprocessors = 132;

int segment_of(std::int64_t batch, std::int64_t tokens, int heads, int dim = 128) {
  return choose_segment({.sequences = {.batch = batch, .tokens = tokens, .count = batch},
                         .key_heads = heads,
                         .value_heads = heads,
                         .key_dim = dim,
                         .value_dim = dim},
                        kMultiprocessors);
}

TEST(Segments, FillTheGpuWhenHeadsAreFew) {
  EXPECT_EQ(segment_of(1, 32768, 8), 2048);
  EXPECT_EQ(segment_of(2, 32768, 4), 2048);
}

TEST(Segments, AreLeftOutWhereTheyCostMore) {
  EXPECT_EQ(segment_of(1, 8192, 96), 0);
  EXPECT_EQ(segment_of(1, 8192, 40), 0);
  EXPECT_EQ(segment_of(1, 256, 1), 0);
}

// The Python tests of segments rely on this.
TEST(Segments, AreWholeBlocksFromTwoThousandTokensOfOneHead) {
  for (const int dim : {32, 64, 128, 200}) {
    for (const std::int64_t batch : {1, 2}) {
      EXPECT_GT(segment_of(batch, 2100, 1, dim), 0);
      EXPECT_EQ(segment_of(batch, 2100, 1, dim) % kBlock, 0);
    }
  }
}

}  // namespace
}  // namespace headwater::delta::cuda::chunked
