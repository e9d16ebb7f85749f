// The warps that feed the forward kernel's steps: one fetches keys, one values, and one passes on what those
// two gather.
#pragma once

#include "ops/attention/cuda/hopper/forward/config.cuh"
#include "ops/attention/cuda/hopper/forward/key_copies.cuh"

namespace headwater::attention::cuda::hopper {

// By a whole warp: calls fetch(run, item, acquire) for each step's keys, or else its values. The steps go
// from the last key to the first.
template <typename Config, bool kOfKeys, typename Fetch>
HW_DEVICE void for_each_run(typename Config::Shared& shared, Fetch fetch) {
  constexpr int kLeadSteps = 2;  // that a bundle has left to fetch when the next is claimed
  unsigned item = 0;
  const auto acquire = [&]() -> Barrier& {
    (kOfKeys ? shared.k_ring : shared.v_ring).acquire(item);
    return kOfKeys ? shared.k_ring.full(item) : shared.values_loaded(item);
  };
  const auto skip_item = [&] {
    if (elect_one()) acquire().arrive();
    __syncwarp();
    ++item;
  };

  if (!kOfKeys) skip_item();
  for (unsigned number = 0;; ++number) {
    const int steps = shared.steps_of(number);
    if (steps == 0) break;
    const ForwardTile& tile = shared.tile(number);
    for (int step = steps - 1; step >= 0; --step, ++item) {
      if (kOfKeys && step == min(steps, kLeadSteps) - 1 && tile.ends_bundle) shared.running_low.arrive();
      fetch(KeyRun::of<Config::kKeys>(tile, step), item, acquire);
      __syncwarp();
    }
    shared.tile_ring.release(number);
  }
  if (kOfKeys) skip_item();
}

// A pair has a loop of its own, since gathering leaves no registers for its addresses.
template <typename Config, bool kOfKeys, int kDim, int kStages>
HW_DEVICE void fetch_steps(const ForwardParams& params, typename Config::Shared& shared,
                           WideTile<Config::kKeys, kDim>* buffers, Barrier (&gathered)[kStages]) {
  const KeySource source = kOfKeys ? KeySource::of_keys(params) : KeySource::of_values(params);
  const auto stage = [](unsigned item) { return Ring<kStages>::stage(item); };
  if (Config::paired(params)) {
    Meetings& fetchers = kOfKeys ? shared.key_fetchers : shared.value_fetchers;
    return for_each_run<Config, kOfKeys>(shared, [&](const KeyRun& run, unsigned item, auto acquire) {
      share_run(buffers[stage(item)], source, run, fetchers, acquire);
    });
  }
  for_each_run<Config, kOfKeys>(shared, [&](const KeyRun& run, unsigned item, auto acquire) {
    if (params.gathers) {
      gather_rows(buffers[stage(item)], source, run, acquire);
      gathered[stage(kOfKeys ? item : item - 1)].arrive_after_copies();
    } else {
      fetch_boxes(buffers[stage(item)], source, run, acquire);
    }
  });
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
      relay(shared.v_gathered, item, shared.values_loaded(item + 1));
    }
  }
}

}  // namespace headwater::attention::cuda::hopper
