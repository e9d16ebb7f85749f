// Decides how the backward pass is cut into tiles on Hopper, lays out its workspace, and launches its
// kernels.
#include <algorithm>
#include <cstdint>

#include "core/workspace.h"
#include "headwater/runtime.h"
#include "ops/attention/cuda/hopper/backward/params.h"
#include "ops/attention/cuda/hopper/sizes.h"
#include "ops/attention/cuda/paths.h"

namespace headwater::attention::cuda::hopper {
namespace {

using headwater::cuda::fits_ragged_map;
using headwater::cuda::make_ragged_map;
using headwater::cuda::stream_of;

// A group's q, d_o and dq seldom fit L2, so tiles share them only by running in step.
constexpr int kGang = 8;
constexpr int kFewestWaves = 3;
constexpr int kFewShares = 4;  // take less time to add up than one step does
constexpr int kClosingWaves = 2;
constexpr std::int64_t kClosingBytes = std::int64_t{64} << 20;

// Tiles that each take a whole group and all its queries run for long, so a few of them would leave the GPU
// idle.
Shares choose_shares(const Problem& problem, const BackwardShape& shape) {
  if (settings().batch_invariant) return {1, 1};
  const std::int64_t tiles =
      problem.keys.sequences.block_capacity(kBackwardKeys) * problem.key_heads * shape.blocks;
  const int wanted = kFewestWaves * multiprocessors(problem);
  int heads = 1;
  while (heads < problem.group() && (problem.group() % heads != 0 || tiles * heads < wanted)) ++heads;
  const std::int64_t steps = mean_length(problem.queries.sequences) / shape.queries;
  const std::int64_t most =
      std::max(steps / kFewestStepsInSplit, std::min<std::int64_t>(steps, kFewShares / heads));
  return {heads, static_cast<int>(
                     std::max<std::int64_t>(std::min(multiprocessors(problem) / (tiles * heads), most), 1))};
}

// Gangs mix cheap tiles with costly ones. Where a lane has too few gangs to put that right, or there are few
// waves, the last ones go strictly by cost. Those tiles are not in step, so their queries must about fit L2.
int choose_closing(const BackwardParams& params, const BackwardShape& shape) {
  const Problem& problem = params.problem;
  const Sequences& keys = problem.keys.sequences;
  if (keys.packed() || problem.mask.right >= keys.tokens) return 0;
  const auto blocks = ceil_div<std::int64_t>(keys.tokens, kBackwardKeys);
  const int at_once = multiprocessors(problem) / shape.blocks;
  const auto closing = ceil_div<std::int64_t>(std::int64_t{kClosingWaves} * at_once, blocks);
  const std::int64_t all = params.order.lanes * keys.count;
  if (all > 2 * closing && blocks > std::int64_t{2} * kGang) return 0;

  const std::int64_t lanes = all > 2 * closing ? closing : all;
  const std::int64_t rows = mean_length(problem.queries.sequences) * problem.group() / params.shares.count();
  const int row_bytes = 6 * problem.key_dim + 2 * problem.value_dim;  // of q, dq's sums and d_o
  return lanes * rows * row_bytes <= kClosingBytes ? static_cast<int>(lanes) : 0;
}

// Sets all but the maps.
void lay_out(BackwardParams& params, Arena& arena) {
  const Problem& problem = params.problem;
  const BackwardShape shape = backward_shape(width_of(problem));
  const std::int64_t blocks = problem.queries.sequences.block_capacity(shape.queries) * problem.heads;
  params.blocks.dq = arena.take<float>(blocks * shape.sums_in_block());
  params.blocks.statistics = arena.take<std::byte>(blocks * statistics_bytes(shape.queries));
  params.blocks.turns = arena.take<unsigned>(blocks * shape.blocks);
  params.queue = arena.take<TileQueue>(1);

  params.shares = choose_shares(problem, shape);
  const Sequences& keys = problem.keys.sequences;
  const auto shares_of = [&](const View& gradient, int dim) {
    return params.shares.count() == 1
               ? Parts{gradient}
               : take_parts(arena, params.shares.count(), keys, problem.key_heads, dim);
  };
  params.dk = shares_of(params.gradients.dk, problem.key_dim);
  params.dv = shares_of(params.gradients.dv, problem.value_dim);

  params.order = {.block = kBackwardKeys,
                  .lanes = problem.key_heads * params.shares.count(),
                  .section = kMostInt,
                  .gang = kGang,
                  .last_block_first = false};
  params.order.closing = choose_closing(params, shape);
  params.tile_count = static_cast<unsigned>(params.order.tile_count(keys));
  params.tiles = arena.take<BackwardTile>(params.tile_count);
}

}  // namespace

// Every sequence takes a whole step and the room of a whole block of dq's sums, which for many very short
// ones is mostly waste.
bool suits_backward(const Problem& problem) {
  const int block = backward_shape(width_of(problem)).queries;
  return problem.sequence_count() <= multiprocessors(problem) ||
         8 * mean_length(problem.queries.sequences) > block;
}

bool accepts(const Problem& problem, const Backward& gradients) {
  return accepts_inputs(problem) &&
         fits_ragged_map({gradients.d_o, problem.value_dim}, problem.queries.sequences) &&
         has_vectors(gradients.o, problem.value_dim) && has_vectors(gradients.dq, problem.key_dim) &&
         has_vectors(gradients.dk, problem.key_dim) && has_vectors(gradients.dv, problem.value_dim);
}

std::size_t backward_workspace_bytes(const Problem& problem) {
  BackwardParams params{.problem = problem};
  Arena arena;
  lay_out(params, arena);
  return arena.used();
}

void backward(const Problem& problem, const Backward& gradients, const Execution& execution) {
  const Width width = width_of(problem);
  const BackwardShape shape = backward_shape(width);
  const Sequences& queries = problem.queries.sequences;
  const Sequences& keys = problem.keys.sequences;
  const int own_keys = kBackwardKeys / shape.blocks;
  BackwardParams params{
      .q = make_ragged_map({problem.q, problem.key_dim}, queries, problem.heads, shape.queries),
      .k = make_ragged_map({problem.k, problem.key_dim}, keys, problem.key_heads, own_keys),
      .v = make_ragged_map({problem.v, problem.value_dim}, keys, problem.key_heads, own_keys),
      .d_o = make_ragged_map({gradients.d_o, problem.value_dim}, queries, problem.heads, shape.queries),
      .problem = problem,
      .gradients = gradients};
  params.problem.deterministic |= settings().batch_invariant;
  Arena arena(execution.workspace.data);
  lay_out(params, arena);
  const auto at_once = std::min<unsigned>(params.tile_count, multiprocessors(problem) / shape.blocks);
  // Tiles wait for each other in the deterministic mode, so a block that has not started must not hold one.
  if (!params.problem.deterministic) params.given_tickets = at_once;
  launch_preparation(width, params, stream_of(execution));
  launch_backward(width, params, static_cast<int>(at_once) * shape.blocks, stream_of(execution));
  launch_conversion(width, params, stream_of(execution));
}

}  // namespace headwater::attention::cuda::hopper
