#include "ops/attention/cuda/hopper/forward/tiling.h"

#include <algorithm>
#include <numeric>

#include "ops/attention/cuda/hopper/sizes.h"
#include "ops/attention/cuda/packing.h"
#include "ops/attention/cuda/plain.h"

namespace headwater::attention::cuda::hopper {
namespace {

using headwater::cuda::make_ragged_map;

// The keys and values of a section should stay in L2, of which each half keeps its own copy.
constexpr std::int64_t kSectionBytes = std::int64_t{16} << 20;
// The copy engine takes about 100 cycles a box, so with smaller ones it is slower than gathering.
constexpr int kSmallestBox = 16;

int packed_heads(const Problem& problem, int rows) {
  const std::int64_t length = mean_length(problem.queries.sequences);
  return choose_packing(problem, rows, [&](int tokens) { return ceil_div<std::int64_t>(length, tokens); });
}

}  // namespace

std::int64_t mean_keys(const Problem& problem) {
  return problem.cache ? std::max(problem.cache.capacity, 1) : mean_length(problem.keys.sequences);
}

bool is_ragged(const Problem& problem) {
  return problem.queries.has_gaps() || problem.keys.has_gaps() || problem.cache;
}

// A window or a start may put a step's first key anywhere in a page.
bool must_gather(const Problem& problem) {
  const Cache& cache = problem.cache;
  return cache.page_table &&
         (cache.page_size % kSmallestBox != 0 || cache.starts || problem.mask.left < cache.capacity);
}

bool is_plain(const Problem& problem) {
  return has_plain_scores(problem) && !problem.dropout && !problem.cache.page_table;
}

// Under dropout a tile's keys begin at a multiple of its block.
std::int64_t reach(const Problem& problem, int queries) {
  return std::int64_t{problem.mask.left} + problem.mask.right + queries + kDropoutBlock;
}

Tiling::Tiling(const Problem& problem, int rows)
    : problem_(problem), heads_(packed_heads(problem, rows)), tokens_(rows / heads_) {}

std::int64_t Tiling::blocks() const {
  return ceil_div<std::int64_t>(mean_length(problem_.queries.sequences), tokens_);
}

std::int64_t Tiling::tiles() const {
  return problem_.sequence_count() * blocks() * (problem_.heads / heads_);
}

std::int64_t Tiling::keys_in_reach() const { return std::min(mean_keys(problem_), reach(problem_, tokens_)); }

// Whether it matters that the longest tiles come first.
bool Tiling::ends_unevenly() const {
  constexpr int kFewestRows = 7 * kForwardRows;  // for each multiprocessor
  // Bundles go back and forth, and so take a head's two tall tiles in turn.
  if (blocks() <= 2 && tokens_ * heads_ > kGroupRows) return false;
  const bool many = tiles() * tokens_ * heads_ >= std::int64_t{kFewestRows} * multiprocessors(problem_);
  return problem_.mask.right < kMaxTokens && (mean_keys(problem_) > kMostShortKeys || !many);
}

// Tiles that read the same keys run together if they can, since a wave's queries and results alone may flush
// L2. Otherwise a section has enough lanes to fill L2, but no fewer than let the last one end evenly.
int Tiling::choose_section() const {
  const int of_key_head = problem_.group() / heads_;
  if (!ends_unevenly()) return of_key_head;
  const std::int64_t bytes = mean_keys(problem_) * 2 * (problem_.key_dim + problem_.value_dim);
  const std::int64_t fitting = std::max<std::int64_t>(kSectionBytes / bytes, 1) * of_key_head;
  const auto even = ceil_div<std::int64_t>(std::int64_t{2} * multiprocessors(problem_), blocks());
  return static_cast<int>(std::min(std::max(fitting, even), kMostInt));
}

ForwardParams Tiling::params(const Partials& results, int step_keys, bool paired) const {
  const Problem& problem = problem_;
  const Sequences& queries = problem.queries.sequences;
  ForwardParams params{
      .q = make_ragged_map({problem.q, problem.key_dim}, queries, problem.heads, tokens_, heads_),
      .problem = problem,
      .results = results,
      .order = {.block = paired ? 2 * tokens_ : tokens_,
                .lanes = problem.heads / heads_ * results.splits,
                .section = choose_section()},
      .pages = Pages(problem.cache),
      .plain = is_plain(problem),
      .ragged = is_ragged(problem),
      .gathers = must_gather(problem),
      .row_to_query = ceil_div(1 << 16, heads_),
      .group = static_cast<unsigned>(problem.group()),
      .paired = paired};
  if (!params.gathers) {
    const int box = params.pages ? std::gcd(problem.cache.page_size, step_keys) : step_keys;
    params.k = make_ragged_map({problem.k, problem.key_dim}, key_rows(problem), problem.key_heads, box);
    params.v = make_ragged_map({problem.v, problem.value_dim}, key_rows(problem), problem.key_heads, box);
  }
  if (!params.ragged && mean_keys(problem) <= kMostShortKeys) {
    params.head_starts[0] = HeadStart::of(problem.q, queries, problem.heads, problem.key_dim);
    params.head_starts[1] = HeadStart::of(problem.k, key_rows(problem), problem.key_heads, problem.key_dim);
  }
  params.tile_count = static_cast<unsigned>(params.order.tile_count(queries));
  return params;
}

}  // namespace headwater::attention::cuda::hopper
