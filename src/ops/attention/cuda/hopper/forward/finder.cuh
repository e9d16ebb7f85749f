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
    for (unsigned bundle = blockIdx.x; ticket(bundle, 0) < params_.tile_count; bundle = claim()) {
      const unsigned first = published_;
      publish(bundle);
      for (unsigned number = first; number != published_; ++number) feed(number);
      if (!params_.claims) break;
      if (published_ != first) shared_.running_low.wait(round++);
    }
    publish_end();
  }

 private:
  HW_DEVICE unsigned claim() const {
    wait_for_previous_kernel();  // which zeroes the counter, and writes nothing else
    return gridDim.x + __shfl_sync(kAllLanes, lane_id() == 0 ? atomicAdd(params_.claims, 1U) : 0, 0);
  }

  // A bundle has one ticket from each of some waves over the grid, which go back and forth to even out costs.
  HW_DEVICE unsigned ticket(unsigned bundle, unsigned member) const {
    const unsigned wave = bundle / gridDim.x * params_.bundle_size + member;
    return wave * gridDim.x + (member % 2 == 0 ? bundle % gridDim.x : gridDim.x - 1 - bundle % gridDim.x);
  }

  HW_DEVICE void publish(unsigned bundle) {
    const unsigned own = ticket(bundle, lane_id());
    const bool exists = lane_id() < params_.bundle_size && own < params_.tile_count;
    const Problem& problem = params_.problem;
    const Place place =
        exists ? params_.order.place(problem.queries.sequences, params_.tile_count - 1 - own) : Place{};
    const Extent extent = problem.extent(place.sequence);
    const bool used = place.first >= 0 && place.first < extent.query_count();
    const unsigned users = __ballot_sync(kAllLanes, used);
    if (bundle == blockIdx.x) sync_at<kWarpgroupSize>(kSetUpForFinder);
    if (used) {
      const unsigned number = published_ + __popc(users & ((1U << lane_id()) - 1));
      Barrier& described = shared_.tile_ring.acquire(number);
      describe_tile<Config::kKeys>(params_, place, extent, shared_.tile(number));
      shared_.tile(number).ends_bundle = users >> lane_id() == 1;
      described.arrive();
    }
    __syncwarp();
    published_ += __popc(users);
  }

  HW_DEVICE void publish_end() {
    if (elect_one()) {
      Barrier& described = shared_.tile_ring.acquire(published_);
      shared_.tile(published_) = {};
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
  unsigned published_ = 1;  // with the empty tile that a block starts on
};

}  // namespace headwater::attention::cuda::hopper
