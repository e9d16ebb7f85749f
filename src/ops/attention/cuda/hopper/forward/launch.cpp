// Decides how the persistent forward kernel shares out its tiles, and launches it.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "ops/attention/cuda/hopper/forward/tiling.h"
#include "ops/attention/cuda/hopper/sizes.h"

namespace headwater::attention::cuda::hopper {
namespace {

using headwater::cuda::stream_of;

// Enough to hide the finding of the next bundle.
constexpr int kStepsInBundle = 16;
// Ragged bundles differ in cost, so each block needs several to end with the others.
constexpr int kFewestRaggedBundles = 5;

int choose_bundle_size(const Problem& problem, const ForwardShape& shape, int waves) {
  const std::int64_t by_cost = kStepsInBundle / ceil_div<std::int64_t>(mean_keys(problem), shape.keys);
  const int most = std::min(is_ragged(problem) ? waves / kFewestRaggedBundles : waves, kLargestBundle);
  return static_cast<int>(std::max<std::int64_t>(std::min<std::int64_t>(by_cost, most), 1));
}

// Pairs halve the reads of L2, and the power that saves makes long calls up to 2% faster. But both blocks
// take the steps that either needs, and at a sequence's end one may have no queries. So they lose where the
// softmax is the limit, as it is under most options.
bool gains_from_pairs(const ForwardShape& shape, const Tiling& tiling) {
  constexpr int kFewestBlocks = 64;
  constexpr int kFewestKeys = 2048;
  return !shape.softmax_bound() && tiling.blocks() >= kFewestBlocks && tiling.keys_in_reach() >= kFewestKeys;
}

}  // namespace

// A tile's steps begin where its window does. And where the softmax is the limit, a step that is unmasked for
// the whole tile groups its sums differently from one that is not.
bool keeps_rows_apart(const Problem& problem) {
  return problem.mask.left >= kMaxTokens && !forward_shape(width_of(problem)).softmax_bound();
}

bool accepts(const Problem& problem, const Forward& results) {
  // Gathered rows are counted in 16-byte pieces, in 32 bits.
  const Cache& cache = problem.cache;
  const auto reachable = [&](const View& view) {
    return view.offset(cache.page_count - 1, cache.page_size - 1, problem.key_heads - 1) / 8 <=
           std::numeric_limits<std::uint32_t>::max();
  };
  return accepts_inputs(problem) && has_vectors(results.o, problem.value_dim) && Pages::can_index(cache) &&
         (!must_gather(problem) || (reachable(problem.k) && reachable(problem.v)));
}

// As many as fill the GPU once. More could even out the waves, but a cache may hold far fewer keys than it
// has room for.
int choose_splits(const Problem& problem) {
  const ForwardShape shape = forward_shape(width_of(problem));
  if (problem.splits > 0) {
    const std::int64_t keys = std::min(problem.most_keys(), reach(problem, kForwardRows));
    return static_cast<int>(std::min<std::int64_t>(problem.splits, ceil_div<std::int64_t>(keys, shape.keys)));
  }
  const Tiling tiling(problem, kForwardRows);
  const std::int64_t splits = std::min(multiprocessors(problem) / tiling.tiles(),
                                       tiling.keys_in_reach() / (kFewestStepsInSplit * shape.keys));
  return static_cast<int>(std::clamp<std::int64_t>(splits, 1, kMaxSplits));
}

// For the counter of claims.
std::size_t forward_workspace_bytes() { return kBufferAlignment; }

void forward(const Problem& problem, const Partials& results, const Execution& execution) {
  const Width width = width_of(problem);
  const ForwardShape shape = forward_shape(width);
  const Tiling tiling(problem, kForwardRows);
  const bool paired = results.splits == 1 && is_plain(problem) && gains_from_pairs(shape, tiling);
  ForwardParams params = tiling.params(results, shape.keys, paired);
  params.bundles.teams = std::min<unsigned>(params.tile_count, multiprocessors(problem) / (paired ? 2 : 1));
  const auto waves = static_cast<int>(ceil_div(params.tile_count, params.bundles.teams));
  params.bundles.size = choose_bundle_size(problem, shape, waves);
  if (params.bundles.size < waves) params.claims = static_cast<unsigned*>(execution.workspace.data);
  launch_forward(width, params, stream_of(execution));
}

}  // namespace headwater::attention::cuda::hopper
