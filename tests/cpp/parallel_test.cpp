// parallel_for: who runs what, and in which floating-point mode.
#include "cpu/parallel.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <limits>
#include <thread>
#include <vector>

namespace headwater::cpu {
namespace {

bool flushes_denormals() {
  const volatile float smallest = std::numeric_limits<float>::min();
  const volatile float half = smallest / 2;
  return half == 0.0F;
}

bool rounds_up() {
  const volatile float one = 1.0F;
  const volatile float total = one + 1e-10F;
  return total > 1.0F;
}

TEST(ParallelFor, RunsEachTaskOnceAndNeverSharesAWorker) {
  for (const int tasks : {0, 1, 2, 1000}) {
    std::vector<int> runs(tasks);
    std::vector<std::atomic<bool>> busy(max_workers(tasks));
    parallel_for(tasks, [&](std::int64_t task, int worker) {
      ASSERT_LT(worker, max_workers(tasks));
      EXPECT_FALSE(busy[worker].exchange(true));
      ++runs[task];
      std::this_thread::yield();
      busy[worker] = false;
    });
    EXPECT_EQ(runs, std::vector<int>(tasks, 1));
  }
}

TEST(ParallelFor, SetsItsOwnFloatModeAndRestoresTheCallers) {
  std::fesetround(FE_UPWARD);
  parallel_for(100, [](std::int64_t /*task*/, int /*worker*/) {
    EXPECT_TRUE(flushes_denormals());
    EXPECT_FALSE(rounds_up());
  });
  EXPECT_TRUE(rounds_up());
  std::fesetround(FE_TONEAREST);

#pragma omp parallel
  EXPECT_FALSE(flushes_denormals());
}

}  // namespace
}  // namespace headwater::cpu
