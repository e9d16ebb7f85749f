// The warps that feed the forward kernel: one finds tiles and fetches their queries, one fetches keys, one
// values, and one passes on what those two gather.
#pragma once

#include "ops/attention/cuda/hopper/forward_tile.cuh"
#include "ops/attention/cuda/hopper/key_copies.cuh"

namespace headwater::attention::cuda::hopper {

// Returns false if the place holds no queries.
template <int kKeys>
HW_DEVICE bool describe_tile(const ForwardParams& params, const Place& place, ForwardTile& tile) {
  const Problem& problem = params.problem;
  if (place.first < 0) return false;
  tile.extent = problem.extent(place.sequence);
  const Interval queries{place.first, min(place.first + params.q.tokens, tile.extent.query_count())};
  if (queries.size() == 0) return false;

  const unsigned head = place.lane * params.q.heads;
  tile.queries = queries;
  tile.sequence = place.sequence;
  tile.head = static_cast<int>(head % problem.heads);
  tile.key_head = tile.head / problem.group();
  const int split = static_cast<int>(head / problem.heads);
  const Span& span = tile.extent.queries;
  tile.o_offset = params.results.o.offset(split, span.batch, span.begin + queries.begin, tile.head);
  tile.lse_offset = params.results.lse.offset(split, span.batch, span.begin + queries.begin, tile.head);

  Interval keys = tile.extent.keys_seen_by(queries);
  if (problem.dropout) {
    keys.begin &= -kDropoutBlock;
    tile.dropout = {problem.dropout, std::int64_t{place.sequence} * problem.heads + tile.head};
  }
  keys = keys.part(split, params.results.splits, kKeys);
  if (keys.size() == 0) {  // One step that sees nothing writes the empty rows.
    keys = {};
    tile.extent.keys.length = 0;
  }
  tile.keys = keys;
  const Interval common = tile.extent.keys_seen_by_all(queries);
  tile.unmasked = {ceil_div(max(common.begin - keys.begin, 0), kKeys),
                   max(min(common.end, keys.end) - keys.begin, 0) / kKeys};
  tile.steps = max(ceil_div(keys.size(), kKeys), 1);
  return true;
}

// By one thread. A tile is claimed as late as hides its latency, which keeps the blocks evenly loaded.
template <typename Config>
HW_DEVICE void find_tiles(const ForwardParams& params, typename Config::Shared& shared) {
  const auto claim = [&] {
    return params.tickets ? gridDim.x + atomicAdd(params.tickets, 1U) : params.tile_count;
  };
  unsigned ticket = blockIdx.x;
  for (unsigned number = 0;; ++number, ticket = claim()) {
    Barrier& described = shared.tile_ring.acquire(number);
    ForwardTile& tile = shared.tiles[shared.tile_ring.stage(number)];
    for (tile.steps = 0; ticket < params.tile_count; ticket = claim()) {
      const Place place =
          params.order.place(params.problem.queries.sequences, params.tile_count - 1 - ticket);
      if (describe_tile<Config::kKeys>(params, place, tile)) break;
    }
    described.arrive();
    if (tile.steps == 0) return;

    const Span& span = tile.extent.queries;
    Barrier& loaded = shared.q_ring.acquire(number);
    fetch_tokens(
        shared.q, params.q,
        {static_cast<int>(span.batch), static_cast<int>(span.begin) + tile.queries.begin, tile.head, 0},
        tile.queries.size(), loaded);
    loaded.arrive();
    shared.running_low.wait(static_cast<int>(number));
  }
}

// By a whole warp, for the keys or else the values. The steps go from the last key to the first.
template <typename Config, bool kOfKeys, int kDim, int kStages>
HW_DEVICE void fetch_steps(const ForwardParams& params, typename Config::Shared& shared,
                           WideTile<Config::kKeys, kDim>* buffers, Ring<kStages>& ring,
                           Barrier (&gathered)[kStages]) {
  constexpr int kLeadSteps = 2;
  const Problem& problem = params.problem;
  unsigned item = 0;
  for (unsigned number = 0;; ++number) {
    const int steps = shared.steps_of(number);
    if (steps == 0) break;
    const ForwardTile& tile = shared.tile(number);
    for (int step = steps - 1; step >= 0; --step, ++item) {
      const int first = tile.keys.begin + step * Config::kKeys;
      if (kOfKeys && step == min(steps, kLeadSteps) - 1) shared.running_low.arrive();

      const KeySource source{kOfKeys ? params.k : params.v, kOfKeys ? problem.k : problem.v,
                             kOfKeys ? problem.key_dim : problem.value_dim, params.pages};
      const KeyRun run{static_cast<int>(tile.extent.keys.batch),
                       static_cast<int>(tile.extent.keys.begin) + first, tile.key_head,
                       min(Config::kKeys, tile.keys.end - first)};
      const auto acquire = [&]() -> Barrier& { return ring.acquire(item); };
      auto& buffer = buffers[ring.stage(item)];
      if (params.gathers) {
        gather_rows(buffer, source, run, acquire);
        gathered[ring.stage(item)].arrive_after_copies();
      } else if (params.pages) {
        fetch_pages(buffer, source, run, acquire);
      } else {
        fetch_run(buffer, source, run, acquire);
      }
      __syncwarp();
    }
    shared.tile_ring.release(number);
  }
  wait_for_copies();
}

// By a whole warp. Gathered rows need a fence before products may read them, and it would stall a consumer.
template <typename Config>
HW_DEVICE void relay_gathered(typename Config::Shared& shared) {
  unsigned item = 0;
  for (unsigned number = 0;; ++number) {
    const int steps = shared.steps_of(number);
    if (steps == 0) break;
    shared.tile_ring.release(number);
    for (const unsigned end = item + steps; item != end; ++item) {
      relay(shared.k_gathered, item, shared.k_ring.full(item));
      relay(shared.v_gathered, item, shared.v_ring.full(item));
    }
  }
}

}  // namespace headwater::attention::cuda::hopper
