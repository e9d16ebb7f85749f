// The warps that feed the forward kernel's steps: one fetches keys, one values, and one passes on what those
// two gather.
#pragma once

#include "ops/attention/cuda/hopper/forward/config.cuh"
#include "ops/attention/cuda/hopper/forward/key_copies.cuh"

namespace headwater::attention::cuda::hopper {

// By a whole warp, for the keys or else the values. The steps go from the last key to the first.
template <typename Config, bool kOfKeys, int kDim, int kStages>
HW_DEVICE void fetch_steps(const ForwardParams& params, typename Config::Shared& shared,
                           WideTile<Config::kKeys, kDim>* buffers, Ring<kStages>& ring,
                           Barrier (&gathered)[kStages]) {
  constexpr int kLeadSteps = 2;  // that a bundle has left to fetch when the next is claimed
  // A tile cannot begin without its queries, which have one buffer. Where it has just one step, fetching the
  // keys of two later tiles only delays them. With options, there is no register to spare for this.
  constexpr bool kHoldsBack = Config::kQueryStages == 1 && kStages > 2 && !Config::kOptions;
  unsigned item = 0;
  const auto acquire = [&]() -> Barrier& {
    ring.acquire(item);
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
      if (kHoldsBack && steps == 1) ring.acquire(item - 2 + kStages);  // until item - 2 is released

      const KeySource source = kOfKeys ? KeySource::of_keys(params) : KeySource::of_values(params);
      const KeyRun run = KeyRun::of<Config::kKeys>(tile, step);
      auto& buffer = buffers[ring.stage(item)];
      if constexpr (Config::kPaired) {
        share_run(buffer, source, run, kOfKeys ? shared.key_fetchers : shared.value_fetchers, acquire);
      } else if (Config::gathers(params)) {
        gather_rows(buffer, source, run, acquire);
        gathered[ring.stage(kOfKeys ? item : item - 1)].arrive_after_copies();
      } else {
        fetch_boxes<Config::kOptions>(buffer, source, run, acquire);
      }
      __syncwarp();
    }
    shared.tile_ring.release(number);
  }
  if (kOfKeys) skip_item();
  if (Config::kOptions) wait_for_copies();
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
