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
// Past this many steps for each block that fits, the persistent kernel makes up for its slower start. It does
// so sooner in a call that favours it.
constexpr int kMostSteps = 20;
constexpr int kMostFavouredSteps = 11;
constexpr int kSetupSteps = 2;  // what it costs to begin a tile

std::int64_t rows_for_a_key(const Problem& problem) {
  return mean_length(problem.queries.sequences) * problem.group();
}

// Whether one tile holds all the rows that meet a key, which is then read only once.
bool streams_keys(const Problem& problem) { return rows_for_a_key(problem) <= kGroupRows; }

// For blocks on the GPU; 0 if the width lacks the form.
int room_for(const Problem& problem, Form form) {
  return shape_of(width_of(problem), form).blocks * multiprocessors(problem);
}

// Whether a tile sees half of the keys in reach, on average.
bool is_triangular(const Problem& problem, const Tiling& tiling) {
  return problem.mask.right == 0 && !problem.cache && tiling.keys_in_reach() == mean_keys(problem);
}

// Whether tiles of 128 rows by 128 keys would be largely padding or masked, or too few to pay for their
// start.
bool is_short(const Problem& problem, const Tiling& tiling) {
  constexpr int kMostKeys = 256;
  const std::int64_t keys = tiling.keys_in_reach();
  const bool triangular = is_triangular(problem, tiling);
  if (width_of(problem) == Width::k64) return (triangular ? keys / 2 : keys) <= kMostKeys;
  if (is_ragged(problem)) return keys <= kGroupRows;  // since some sequences may be far longer
  if (keys <= (width_of(problem) == Width::k96 ? 96 : kGroupRows)) return true;
  const bool one_wave = tiling.tiles() <= room_for(problem, Form::kCrowded);
  return keys <= kMostKeys && (one_wave || (triangular && tiling.packs_heads()));
}

// The tiling is the lean form's.
Form choose_form(const Problem& problem, const Tiling& tiling) {
  constexpr int kFewestCrowdedRows = 17;  // The decode kernel wastes less on fewer.
  if (tiling.tiles() <= room_for(problem, Form::kLean)) return Form::kLean;
  const int room = room_for(problem, Form::kCrowded);
  const bool may_crowd = room > 0 && !problem.cache && rows_for_a_key(problem) >= kFewestCrowdedRows;
  if (may_crowd && (is_short(problem, tiling) || (streams_keys(problem) && tiling.tiles() >= room)))
    return Form::kCrowded;
  return !streams_keys(problem) && room_for(problem, Form::kTall) > 0 ? Form::kTall : Form::kLean;
}

struct Plan {
  Form form;
  Shape shape;
  Tiling tiling;
  int room;

  explicit Plan(const Problem& problem) : Plan(problem, Tiling(problem, kGroupRows)) {}

  Plan(const Problem& problem, const Tiling& lean)
      : form(choose_form(problem, lean)),
        shape(shape_of(width_of(problem), form)),
        tiling(shape.rows() == kGroupRows ? lean : Tiling(problem, shape.rows())),
        room(room_for(problem, form)) {}

  std::int64_t steps() const { return ceil_div<std::int64_t>(tiling.keys_in_reach(), shape.keys); }
};

// At least 1.
std::int64_t wanted_splits(const Problem& problem, const Plan& plan) {
  const auto filling = std::max<std::int64_t>(multiprocessors(problem) / plan.tiling.tiles(), 1);
  if (plan.form != Form::kLean || plan.steps() < kFewestStepsInSplit) return 1;
  if (!streams_keys(problem)) return std::min(filling, plan.steps() / kFewestStepsInSplit);
  const std::int64_t even = std::min(filling, plan.steps());
  if (problem.sequence_count() == 1 || !is_ragged(problem)) return even;

  const std::int64_t longest = std::min(problem.most_keys(), reach(problem, plan.shape.rows()));
  return std::max(even, ceil_div(longest * 2 * (problem.key_dim + problem.value_dim), kMostRaggedBytes));
}

// The persistent kernel claims a small ragged batch's tiles one by one, which short ones cannot hide.
bool favours_persistent(const Problem& problem) {
  return is_plain(problem) && width_of(problem) != Width::k64 &&
         (!is_ragged(problem) || mean_keys(problem) > kForwardRows);
}

// Than the persistent kernel would.
bool ends_sooner(const Problem& problem, const Plan& plan, std::int64_t splits) {
  const std::int64_t blocks = plan.tiling.tiles() * splits;
  const std::int64_t steps = ceil_div(plan.steps(), splits);
  const std::int64_t cost =
      blocks * (kSetupSteps + (is_triangular(problem, plan.tiling) ? steps / 2 : steps));
  if (splits > 1 || !favours_persistent(problem)) return cost <= kMostSteps * plan.room;
  const int most_waves = plan.shape.blocks;  // A block's start is hidden only by its neighbours' work.
  return blocks <= most_waves * plan.room && cost <= kMostFavouredSteps * plan.room;
}

// A block fetches its next tile while it ends the one before. But the longer its work, the less evenly the
// blocks end, and in a ragged batch any tile may be long.
int choose_bundle_size(const Problem& problem, const Plan& plan) {
  constexpr int kMostKeys = 2048;
  constexpr int kFewestWaves = 6;
  const std::int64_t keys = plan.tiling.keys_in_reach();
  if (plan.form == Form::kLean) return 1;
  if (keys <= kMostShortKeys && !is_ragged(problem)) return kMostTiles;
  return keys <= kMostKeys && plan.tiling.tiles() >= std::int64_t{kFewestWaves} * plan.room ? 2 : 1;
}

// Where one round of bundles holds all the tiles, and those cost the same, fewer blocks may share them out
// evenly.
unsigned choose_teams(const Problem& problem, const Plan& plan, int bundle_size) {
  const auto waves = ceil_div<std::int64_t>(plan.tiling.tiles(), plan.room);
  const bool alike = problem.mask.right >= kMaxTokens && !is_ragged(problem);
  if (plan.form != Form::kCrowded || !alike || waves > bundle_size) return plan.room;
  return static_cast<unsigned>(ceil_div(plan.tiling.tiles(), waves));
}

}  // namespace

// A bound on the splits promises cuts that depend on the sequence alone, so it keeps to the other kernels.
bool suits(const Problem& problem) {
  if (problem.splits > 0 || must_gather(problem)) return false;
  const Plan plan(problem);
  const std::int64_t splits = wanted_splits(problem, plan);
  const int waves = problem.cache.page_table ? kMostPagedWaves : kMostWaves;
  if (plan.form != Form::kLean && !problem.cache.page_table) return true;
  if (!streams_keys(problem)) return ends_sooner(problem, plan, splits);
  return splits <= kMaxSplits && plan.tiling.tiles() * splits <= waves * plan.room;
}

int choose_splits(const Problem& problem) {
  return static_cast<int>(std::min<std::int64_t>(wanted_splits(problem, Plan(problem)), kMaxSplits));
}

void forward(const Problem& problem, const Partials& results, cudaStream_t stream) {
  const Plan plan(problem);
  ForwardParams params = plan.tiling.params(results, plan.shape.keys);
  params.bundles.size = choose_bundle_size(problem, plan);
  params.bundles.teams = choose_teams(problem, plan, params.bundles.size);
  launch_kernel(width_of(problem), plan.form, params, stream);
}

}  // namespace headwater::attention::cuda::hopper::light
