// The warps that serve the backward kernel's consumers: one claims tiles and fetches, one passes dS on, and
// two keep the additions to dq in order.
#pragma once

#include "ops/attention/cuda/hopper/backward/tile.cuh"

namespace headwater::attention::cuda::hopper {

template <typename Config>
class Fetcher {
 public:
  HW_DEVICE Fetcher(const BackwardParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared) {}

  // By a whole warp.
  HW_DEVICE void run() {
    int first_step = 0;
    for (unsigned number = 0;; ++number) {
      BackwardTile& tile = shared_.tiles[shared_.tile_ring.stage(number)];
      Barrier& described = shared_.tile_ring.acquire(number);
      const int steps = claim(tile, number == 0 && params_.given_tickets > 0);
      described.arrive();
      if (steps < 0) return;
      if (elect_one()) fetch(tile, number, {first_step, first_step + steps});
      first_step += steps;
      __syncwarp();
    }
  }

 private:
  // Copies the next tile's description, and returns its steps. They are negative at the end of the work.
  HW_DEVICE int claim(BackwardTile& tile, bool given) {
    constexpr int kWords = sizeof tile / sizeof(int);
    static_assert(kWords <= kWarpSize);
    for (;; given = false) {
      const unsigned ticket = given ? blockIdx.x / Config::kBlocks
                                    : draw_ticket<Config::kPaired>(&params_.queue->tickets, shared_.fetchers);
      const bool exists = ticket < params_.tile_count;
      const int word =
          exists && lane_id() < kWords ? reinterpret_cast<const int*>(params_.tiles + ticket)[lane_id()] : -1;
      const int steps = __shfl_sync(kAllLanes, word, offsetof(BackwardTile, steps) / sizeof(int));
      if (exists && steps < 0) continue;
      if (lane_id() < kWords) reinterpret_cast<int*>(&tile)[lane_id()] = word;
      __syncwarp();
      return steps;
    }
  }

  // The first queries come before the keys, whose buffer the tile before still holds.
  HW_DEVICE void fetch(const BackwardTile& tile, unsigned number, const Interval& steps) {
    BackwardStep step(params_.problem, tile, steps.begin);
    do {
      if (step.number < steps.end) fetch_queries(tile, step);
      if (step.number == steps.begin) fetch_keys(tile, number);
      step.advance(params_.problem);
    } while (step.number < steps.end);
  }

  HW_DEVICE void fetch_keys(const BackwardTile& tile, unsigned number) {
    const int first = min(tile.keys.begin + Config::first_own_key(), tile.keys.end);
    const int count = min(tile.keys.end - first, Config::kOwnKeys);
    const Corner at = corner(tile.extent.keys, first, tile.key_head);
    Barrier& loaded = shared_.key_ring.acquire(number);
    fetch_tokens(shared_.k, params_.k, at, count, loaded);
    fetch_tokens(shared_.v, params_.v, at, count, loaded);
    loaded.arrive();
  }

  HW_DEVICE void fetch_queries(const BackwardTile& tile, const BackwardStep& step) {
    constexpr int kBytes = sizeof shared_.statistics[0];
    const Interval queries = Config::queries_of(tile, step.block);
    const Corner at = corner(tile.extent.queries, queries.begin, step.head);
    const unsigned stage = shared_.query_ring.stage(step.number);
    Barrier& loaded = shared_.query_ring.acquire(step.number);
    fetch_tokens(shared_.q[stage], params_.q, at, queries.size(), loaded);
    fetch_tokens(shared_.d_o[stage], params_.d_o, at, queries.size(), loaded);
    expect_bytes(loaded, kBytes);
    fetch_bytes(&shared_.statistics[stage], params_.blocks.statistics + std::int64_t{step.index} * kBytes,
                kBytes, loaded);
    loaded.arrive();
  }

  static HW_DEVICE Corner corner(const Span& span, int token, int head) {
    return {static_cast<int>(span.batch), static_cast<int>(span.begin) + token, head, 0};
  }

  const BackwardParams& params_;
  typename Config::Shared& shared_;
};

// Calls f(tile, step) for all steps of all the block's tiles. By a whole warp, like all below.
template <typename Shared, typename F>
HW_DEVICE void for_each_step(const BackwardParams& params, Shared& shared, F f) {
  shared.for_each_tile([&](const BackwardTile& tile, unsigned /*number*/, const Interval& steps) {
    for (BackwardStep step(params.problem, tile, steps.begin); step.number < steps.end;
         step.advance(params.problem))
      f(tile, step);
  });
}

// In a pair, a block that has stored a step's dS has also finished with the twin's of the step before. So
// once both have, each may send its own, and knows that its last has arrived.
template <typename Config>
HW_DEVICE void relay_ds(const BackwardParams& params, typename Config::Shared& shared) {
  for_each_step(params, shared, [&](const BackwardTile& /*tile*/, const BackwardStep& step) {
    const unsigned number = step.number;
    Barrier& readable = shared.ds_readable[number % Config::kHandovers];
    if constexpr (Config::kPaired) {
      auto& handover = shared.handover;
      shared.ds_stored[number % Config::kHandovers].wait(number / Config::kHandovers);
      publish_to_products();
      if (elect_one()) {
        shared.relays.meet();
        send_to_twin(handover.ds[number % 2], handover.twin_ds, readable);
        expect_bytes(readable, sizeof handover.twin_ds);
        readable.arrive();
      }
      __syncwarp();
    } else {
      relay(shared.ds_stored, number, readable);
    }
  });
}

template <typename Config>
HW_DEVICE unsigned* turn_of(const BackwardParams& params, const BackwardStep& step) {
  return params.blocks.turns + (std::int64_t{step.index} * Config::kBlocks + Config::rank());
}

HW_DEVICE unsigned load_acquire(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

HW_DEVICE void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The tiles that a block of queries sees add to its dq from the first to the last. Those have lower tickets,
// and the lowest unfinished ticket is always being worked on.
template <typename Config>
HW_DEVICE void await_turns(const BackwardParams& params, typename Config::Shared& shared) {
  const bool waits = params.queue->complete;
  for_each_step(params, shared, [&](const BackwardTile& tile, const BackwardStep& step) {
    const int first_key = tile.extent.keys_seen_by(Config::queries_of(tile, step.block)).begin;
    const unsigned earlier = tile.keys.begin / kBackwardKeys - first_key / kBackwardKeys;
    if (elect_one()) {
      Barrier& permitted = shared.permits.acquire(step.number);
      while (waits && load_acquire(turn_of<Config>(params, step)) < earlier) {
      }
      permitted.arrive();
    }
    __syncwarp();
  });
}

template <typename Config>
HW_DEVICE void pass_turns(const BackwardParams& params, typename Config::Shared& shared) {
  for_each_step(params, shared, [&](const BackwardTile& /*tile*/, const BackwardStep& step) {
    shared.added[step.number % 2].wait(step.number / 2);
    release(shared.permits, step.number);
    if (elect_one()) increment_release(turn_of<Config>(params, step));
  });
}

}  // namespace headwater::attention::cuda::hopper
