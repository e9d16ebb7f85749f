// The threads that serve the backward kernel's consumers: one fetches, and two keep the additions to dq in
// order.
#pragma once

#include "ops/attention/cuda/hopper/backward_tile.cuh"

namespace headwater::attention::cuda::hopper {

// Tiles usually start at the last block, where all of them end. Under a window they end at different blocks
// but are equally long, so each starts where it is at block -t, modulo that length, at time t.
HW_DEVICE int first_step(const Extent& extent, const Interval& blocks, int block_size) {
  if (extent.mask.left >= extent.key_count()) return blocks.end - 1;
  const int length = ceil_div(kBackwardKeys + extent.mask.left + extent.mask.right, block_size);
  const int aligned = blocks.end / length * length - 1;
  return blocks.contains(aligned) ? aligned : blocks.end - 1;
}

// A tile may wait for those before it, so in the deterministic mode they are taken up strictly in order.
template <typename Config>
HW_DEVICE void describe_tile(const BackwardParams& params, BackwardTile& tile) {
  const Problem& problem = params.problem;
  const unsigned ticket = problem.deterministic ? atomicAdd(&params.queue->tickets, 1U) : blockIdx.x;
  const Place place = params.order.place(problem.keys.sequences, gridDim.x - 1 - ticket);
  tile.steps = -1;
  if (place.first < 0) return;
  const Extent extent = problem.extent(place.sequence);
  const Interval keys{place.first, min(place.first + Config::kKeys, extent.key_count())};
  if (keys.size() == 0) return;

  const Shares& shares = params.shares;
  const int lane = place.lane / Config::kParts;
  const int heads = problem.group() / shares.heads;
  const int first_head = lane / shares.queries * heads;
  const Interval seeing = extent.queries_seeing(keys);
  const Interval shared =
      Interval{0, extent.query_count()}.part(lane % shares.queries, shares.queries, Config::kQueries);
  const Interval queries{max(seeing.begin, shared.begin), min(seeing.end, shared.end)};

  tile.extent = extent;
  tile.keys = keys;
  tile.heads = {first_head, first_head + heads};
  tile.first_block = problem.queries.sequences.first_block(place.sequence, Config::kQueries);
  tile.blocks = {queries.begin / Config::kQueries, ceil_div(queries.end, Config::kQueries)};
  tile.start = first_step(extent, tile.blocks, Config::kQueries);
  tile.key_head = lane / shares.count();
  tile.share = lane % shares.count();
  tile.part = place.lane % Config::kParts;
  tile.steps = queries.size() == 0 ? 0 : heads * tile.blocks.size();
}

HW_DEVICE Corner corner(const Span& span, int token, int head) {
  return {static_cast<int>(span.batch), static_cast<int>(span.begin) + token, head, 0};
}

template <typename Config>
HW_DEVICE void fetch_tile(const BackwardParams& params, typename Config::Shared& shared) {
  const BackwardTile& tile = shared.tile;
  const Corner keys = corner(tile.extent.keys, tile.keys.begin, tile.key_head);
  fetch_tokens(shared.k, params.k, keys, tile.keys.size(), shared.keys_loaded);
  fetch_tokens(shared.v, params.v, keys, tile.keys.size(), shared.keys_loaded);
  shared.keys_loaded.arrive();

  for (BackwardStep step(params.problem, tile); step.number < tile.steps; step.advance(params.problem)) {
    constexpr int kBytes = sizeof shared.statistics[0];
    const Interval queries = Config::queries_of(tile, step.block);
    const Corner at = corner(tile.extent.queries, queries.begin, step.head);
    const unsigned stage = shared.query_ring.stage(step.number);
    Barrier& loaded = shared.query_ring.acquire(step.number);
    fetch_tokens(shared.q[stage], params.q, at, queries.size(), loaded);
    fetch_tokens(shared.d_o[stage], params.d_o, at, queries.size(), loaded);
    expect_bytes(loaded, kBytes);
    fetch_bytes(&shared.statistics[stage], params.blocks.statistics + std::int64_t{step.index} * kBytes,
                kBytes, loaded);
    loaded.arrive();
  }
}

template <typename Config>
HW_DEVICE unsigned* turn_of(const BackwardParams& params, const BackwardTile& tile,
                            const BackwardStep& step) {
  return params.blocks.turns + (std::int64_t{step.index} * Config::kParts + tile.part);
}

HW_DEVICE unsigned load_acquire(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

HW_DEVICE void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The tiles that a block of queries sees add to its dq from the first to the last.
template <typename Config>
HW_DEVICE void await_turns(const BackwardParams& params, typename Config::Shared& shared) {
  const bool waits = params.queue->complete;
  const BackwardTile& tile = shared.tile;
  for (BackwardStep step(params.problem, tile); step.number < tile.steps; step.advance(params.problem)) {
    const int first_key = tile.extent.keys_seen_by(Config::queries_of(tile, step.block)).begin;
    const unsigned earlier = tile.keys.begin / Config::kKeys - first_key / Config::kKeys;
    const unsigned* const turn = turn_of<Config>(params, tile, step);
    Barrier& permitted = shared.permits.acquire(step.number);
    while (waits && load_acquire(turn) < earlier) {
    }
    permitted.arrive();
  }
}

// By a whole warp.
template <typename Config>
HW_DEVICE void pass_turns(const BackwardParams& params, typename Config::Shared& shared) {
  const BackwardTile& tile = shared.tile;
  for (BackwardStep step(params.problem, tile); step.number < tile.steps; step.advance(params.problem)) {
    shared.added[step.number % 2].wait(step.number / 2);
    __syncwarp();
    shared.permits.release(step.number);
    if (elect_one()) increment_release(turn_of<Config>(params, tile, step));
  }
}

}  // namespace headwater::attention::cuda::hopper
