// The warp that finds the forward kernel's tiles, and fetches their queries.
#pragma once

#include "cuda/overlap.cuh"
#include "ops/attention/cuda/hopper/forward/config.cuh"

namespace headwater::attention::cuda::hopper {

// Describing a tile takes longer than a step, so short tiles are claimed in bundles, with a lane for each.
template <typename Config>
class Finder {
 public:
  HW_DEVICE Finder(const ForwardParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared) {}

  // A bundle is claimed as late as hides its latency, which keeps the blocks evenly loaded.
  HW_DEVICE void run() {
    int round = 0;
    unsigned bundle = own_team();
    do {
      const unsigned first = published_;
      publish(bundle);
      for (unsigned number = first; number != published_; ++number) feed(number);
      if (!params_.claims) break;
      if (published_ != first) shared_.running_low.wait(round++);
      bundle = claim();
    } while (params_.bundles.ticket(bundle, 0) < params_.tile_count);
    publish_end();
  }

 private:
  static HW_DEVICE unsigned own_team() { return blockIdx.x / Config::kBlocks; }

  HW_DEVICE unsigned claim() const {
    wait_for_previous_kernel();  // which zeroes the counter, and writes nothing else
    return params_.bundles.teams + draw_ticket<Config::kPaired>(params_.claims, shared_.finders);
  }

  HW_DEVICE void publish(unsigned bundle) {
    const TileSite site = own_site(params_, bundle);
    const bool used = site.is_used();
    const unsigned users = __ballot_sync(kAllLanes, used);
    if (bundle == own_team()) sync_at<kWarpgroupSize>(kSetUpForFinder);
    if (used) {
      const unsigned number = published_ + __popc(users & ((1U << lane_id()) - 1));
      Barrier& described = shared_.tile_ring.acquire(number);
      describe_tile<Config>(params_, site, shared_.tile(number));
      if constexpr (Config::kPaired) keep_own_queries(shared_.tile(number));
      shared_.tile(number).ends_bundle = users >> lane_id() == 1;
      described.arrive();
    }
    __syncwarp();
    published_ += __popc(users);
  }

  // The first block of a pair takes as many as it can, and the second takes any that are left.
  HW_DEVICE void keep_own_queries(ForwardTile& tile) const {
    const int tokens = params_.q.tokens;
    const int middle = min(tile.queries.begin + tokens, tile.queries.end);
    if (rank_in_pair() == 0) {
      tile.queries.end = middle;
    } else {
      tile.queries.begin = middle;
      tile.o_offset += tokens * params_.results.o.first.stride[1];
      tile.lse_offset += tokens * params_.results.lse.first.stride[1];
    }
  }

  HW_DEVICE void publish_end() {
    if (elect_one()) {
      Barrier& described = shared_.tile_ring.acquire(published_);
      shared_.tile(published_).steps = 0;
      described.arrive();
    }
  }

  HW_DEVICE void feed(unsigned number) const {
    if (elect_one())
      fetch_queries(shared_.queries(number), params_, shared_.tile(number), shared_.q_ring.acquire(number));
    __syncwarp();
  }

  const ForwardParams& params_;
  typename Config::Shared& shared_;
  unsigned published_ = 0;
};

}  // namespace headwater::attention::cuda::hopper
