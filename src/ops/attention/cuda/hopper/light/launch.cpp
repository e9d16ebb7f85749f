// Decides which calls the light kernel takes, and how their keys are split.
#include <algorithm>
#include <cstdint>

#include "ops/attention/cuda/hopper/forward/tiling.h"
#include "ops/attention/cuda/hopper/light/shape.h"
#include "ops/attention/cuda/hopper/sizes.h"

namespace headwater::attention::cuda::hopper::light {
namespace {

// Each sequence is split as often as every other. So that a long one does not hold up a ragged batch, no part
// of it has more keys and values than one block reads in about 20 us.
constexpr std::int64_t kMostRaggedBytes = std::int64_t{1} << 20;
// A cache may be nearly empty, and each wave of blocks then takes about 3 us for nothing.
constexpr int kMostWaves = 4;
// Small boxes cost 2% of the bandwidth, so with pages the decode kernel catches up sooner.
constexpr int kMostPagedWaves = 2;
// Past this many steps for each block that fits, the persistent kernel makes up for its slower start.
constexpr int kMostSteps = 24;
constexpr int kSetupSteps = 2;  // what it costs to begin a tile

// Whether one tile holds all the rows that meet a key, which is then read only once.
bool streams_keys(const Problem& problem) {
  return mean_length(problem.queries.sequences) * problem.group() <= kGroupRows;
}

bool pairs(const Problem& problem) {
  const Shape shape = shape_of(Width::k64, true);
  return can_pair(width_of(problem)) && !streams_keys(problem) &&
         Tiling(problem, shape.rows()).tiles() >= shape.blocks * multiprocessors(problem);
}

struct Plan {
  bool paired;
  Shape shape;
  Tiling tiling;

  explicit Plan(const Problem& problem)
      : paired(pairs(problem)), shape(shape_of(width_of(problem), paired)), tiling(problem, shape.rows()) {}

  std::int64_t steps() const { return ceil_div<std::int64_t>(tiling.keys_in_reach(), shape.keys); }
};

// At least 1.
std::int64_t wanted_splits(const Problem& problem, const Plan& plan) {
  const auto filling = std::max<std::int64_t>(multiprocessors(problem) / plan.tiling.tiles(), 1);
  if (plan.steps() < kFewestStepsInSplit) return 1;
  if (!streams_keys(problem)) return std::min(filling, plan.steps() / kFewestStepsInSplit);
  const std::int64_t even = std::min(filling, plan.steps());
  if (problem.sequence_count() == 1 || !is_ragged(problem)) return even;

  const std::int64_t longest = std::min(problem.most_keys(), reach(problem, plan.shape.rows()));
  return std::max(even, ceil_div(longest * 2 * (problem.key_dim + problem.value_dim), kMostRaggedBytes));
}

}  // namespace

// A bound on the splits promises cuts that depend on the sequence alone, so it keeps to the other kernels.
bool suits(const Problem& problem) {
  if (problem.splits > 0 || must_gather(problem)) return false;
  const Plan plan(problem);
  const std::int64_t splits = wanted_splits(problem, plan);
  const std::int64_t blocks = plan.tiling.tiles() * splits;
  const std::int64_t room = std::int64_t{plan.shape.blocks} * multiprocessors(problem);
  const int waves = problem.cache.page_table ? kMostPagedWaves : kMostWaves;
  if (streams_keys(problem)) return splits <= kMaxSplits && blocks <= waves * room;
  if (plan.paired && !problem.cache.page_table) return true;

  const std::int64_t steps = ceil_div(plan.steps(), splits);
  const bool triangular =
      problem.mask.right == 0 && !problem.cache && plan.tiling.keys_in_reach() == mean_keys(problem);
  return blocks * (kSetupSteps + (triangular ? steps / 2 : steps)) <= kMostSteps * room;
}

int choose_splits(const Problem& problem) {
  return static_cast<int>(std::min<std::int64_t>(wanted_splits(problem, Plan(problem)), kMaxSplits));
}

void forward(const Problem& problem, const Partials& results, cudaStream_t stream) {
  const Plan plan(problem);
  launch_kernel(width_of(problem), plan.paired, plan.tiling.params(results, plan.shape.keys), stream);
}

}  // namespace headwater::attention::cuda::hopper::light
