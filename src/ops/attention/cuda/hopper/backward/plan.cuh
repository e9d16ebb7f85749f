// Describes the backward kernel's tiles ahead of it, since its producers lack the registers and the time.
#pragma once

#include "ops/attention/cuda/hopper/backward/tile.cuh"

namespace headwater::attention::cuda::hopper {

// The block of a tile's first step. Tiles usually start at the last block, where all of them end. Under a
// window they end at different blocks but are equally long, so each starts where it is at block -t, modulo
// that length, at time t.
HW_DEVICE int first_step(const Extent& extent, const Interval& blocks, int block_size) {
  if (extent.mask.left >= extent.key_count()) return blocks.end - 1;
  const int length = ceil_div(kBackwardKeys + extent.mask.left + extent.mask.right, block_size);
  const int aligned = blocks.end / length * length - 1;
  return blocks.contains(aligned) ? aligned : blocks.end - 1;
}

template <int kQueries>
HW_DEVICE BackwardTile describe_tile(const BackwardParams& params, unsigned ticket) {
  const Problem& problem = params.problem;
  const Place place = params.order.place(problem.keys.sequences, params.tile_count - 1 - ticket);
  if (place.first < 0) return {.steps = -1};
  const Extent extent = problem.extent(place.sequence);
  const Interval keys{place.first, min(place.first + kBackwardKeys, extent.key_count())};
  if (keys.size() == 0) return {.steps = -1};

  const Shares& shares = params.shares;
  const int heads = problem.group() / shares.heads;
  const int first_head = place.lane / shares.queries * heads;
  const Interval seeing = extent.queries_seeing(keys);
  const Interval shared =
      Interval{0, extent.query_count()}.part(place.lane % shares.queries, shares.queries, kQueries);
  const Interval queries{max(seeing.begin, shared.begin), min(seeing.end, shared.end)};
  const Interval blocks{queries.begin / kQueries, ceil_div(queries.end, kQueries)};
  return {.extent = {extent.queries, extent.keys, extent.mask},
          .keys = keys,
          .heads = {first_head, first_head + heads},
          .first_block = problem.queries.sequences.first_block(place.sequence, kQueries),
          .blocks = blocks,
          .start = first_step(extent, blocks, kQueries),
          .key_head = place.lane / shares.count(),
          .share = place.lane % shares.count(),
          .steps = queries.size() == 0 ? 0 : heads * blocks.size()};
}

// By a whole block.
HW_DEVICE void reset_queue(const BackwardParams& params) {
  bool rising = true;
  const auto scan = [&](const Sequences& sequences) {
    for (std::int64_t i = threadIdx.x; sequences.packed() && i < sequences.count; i += blockDim.x)
      rising &= sequences.boundary(i) <= sequences.boundary(i + 1);
  };
  if (params.problem.deterministic) {
    scan(params.problem.queries.sequences);
    scan(params.problem.keys.sequences);
  }
  const bool complete = __syncthreads_and(static_cast<int>(rising)) != 0;
  if (threadIdx.x == 0) *params.queue = {params.given_tickets, complete};
}

// By the first blocks of a grid, with a thread for each tile.
template <int kQueries>
HW_DEVICE void plan_tiles(const BackwardParams& params) {
  if (blockIdx.x == 0) reset_queue(params);
  const unsigned ticket = blockIdx.x * blockDim.x + threadIdx.x;
  if (ticket < params.tile_count) params.tiles[ticket] = describe_tile<kQueries>(params, ticket);
}

}  // namespace headwater::attention::cuda::hopper
