// The tiles that one block of the light kernel takes, and a fetching warp's way through their keys.
#pragma once

#include "ops/attention/cuda/hopper/forward/key_copies.cuh"

namespace headwater::attention::cuda::hopper::light {

template <int kMost>
struct Bundle {
  ForwardTile tiles[kMost];
  int count;
  int steps;  // of all its tiles

  // By a whole warp, with a lane for each tile.
  template <typename Config>
  HW_DEVICE void find(const ForwardParams& params) {
    const int lane = lane_id();
    const TileSite site = kMost == 1 ? TileSite(params, blockIdx.x) : own_site(params, blockIdx.x);
    const bool used = site.is_used() && (kMost > 1 || lane == 0);
    const unsigned users = kMost == 1 ? 0 : __ballot_sync(kAllLanes, used);
    ForwardTile& own = tiles[__popc(users & ((1U << lane) - 1))];
    if (used) describe_tile<Config>(params, site, own);

    const int own_steps = used ? own.steps : 0;
    const int all_steps = kMost == 1 ? own_steps : __reduce_add_sync(kAllLanes, own_steps);
    if (lane != 0) return;
    count = __popc(users);
    steps = all_steps;
  }
};

// It holds what the next copy needs, since shared memory answers slowly while products run, and the whole
// warpgroup would wait.
template <int kKeys>
class KeyCursor {
 public:
  // By a whole warp.
  HW_DEVICE KeyRun advance(const ForwardTile* tiles) {
    if (__builtin_expect(rest_.count <= 0, 0)) open(tiles[opened_++]);
    const KeyRun run{rest_.row, rest_.position, rest_.head, min(rest_.count, kKeys)};
    rest_.position += kKeys;
    rest_.count -= kKeys;
    return run;
  }

 private:
  HW_DEVICE void open(const ForwardTile& tile) {
    const auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
    const KeyRun first = KeyRun::of<kKeys>(tile, 0);
    rest_ = {uniform(first.row), uniform(first.position), uniform(first.head), uniform(tile.keys.size())};
  }

  int opened_ = 0;  // tiles
  KeyRun rest_{};   // of the last of them
};

}  // namespace headwater::attention::cuda::hopper::light
