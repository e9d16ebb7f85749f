// The forward pass on Hopper. For each step over a tile's keys:
//
//   S = Q K^T,   P = softmax(S) so far,   O += P V
//
// Blocks are persistent. One warpgroup produces, and each of the others owns 64 of a tile's rows. A consumer
// issues one step's S together with the step before's O, and then works on the softmax under the other's
// products. This pipeline never drains: a tile's last O is issued with the next tile's first S.
// In a long call, pairs of blocks take neighbouring queries, and fetch their keys and values once for both.
//
//   warp 0        finds the tiles, and fetches their queries    finder.cuh
//   warps 1, 2    fetch the keys, and the values                producers.cuh
//   warp 3        passes gathered rows on to the products       producers.cuh
//   warps 4-11    consume                                       consumer.cuh
#include "ops/attention/cuda/hopper/forward/consumer.cuh"
#include "ops/attention/cuda/hopper/forward/finder.cuh"
#include "ops/attention/cuda/hopper/forward/producers.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"

namespace headwater::attention::cuda::hopper {
namespace {

// By one lane of each producer warp but the finder, which need not wait for it.
template <typename Config>
HW_DEVICE void set_up(const ForwardParams& params, typename Config::Shared& shared, int warp) {
  constexpr int kConsumerWarps = Config::kGroups * kWarpgroupWarps;
  if (warp == 1) {
    shared.tile_ring.init(1, kConsumerWarps + (Config::gathers(params) ? 3 : 2));  // and warps from 1 on
  } else if (warp == 2) {
    shared.k_ring.init(Config::kSoftmaxBound ? 2 : 1, kConsumerWarps);
    shared.v_ring.init(1, kConsumerWarps);
    if constexpr (Config::kPaired) {
      shared.finders.init();
      shared.key_fetchers.init();
      shared.value_fetchers.init();
    }
  } else {
    prefetch_maps(params);
    shared.q_ring.init(1, kConsumerWarps);
    for (Barrier& gathered : shared.k_gathered) gathered.init(1);
    for (Barrier& gathered : shared.v_gathered) gathered.init(1);
    shared.running_low.init(1);
  }
  publish_to_products();
}

template <typename Config>
HW_DEVICE void attend(const ForwardParams& params, const Scoring& scoring) {
  auto& shared = pinned_shared_memory<typename Config::Shared>();
  const int warp = warp_id();
  if (!Config::kPaired && warp == kWarpgroupWarps) take_head_start(params);
  if (warp > 0 && warp < kWarpgroupWarps) {
    if (elect_one()) set_up<Config>(params, shared, warp);
    __syncwarp();
    arrive_at<kWarpgroupSize>(kSetUpForFinder);
  }
  if (Config::kPaired) sync_pair();
  if (warp > 0) sync_at<Config::kThreads - kWarpSize>(kSetUp);

  // ptxas lays these out from the last to the first. So the finder, for which all the rest wait, is always
  // among the code that a launch prefetches.
  if (warp >= kWarpgroupWarps) {
    set_registers<Config::kLaunchRegisters, Config::kConsumerRegisters>();
    ForwardConsumer<Config>(params, scoring, shared, warp - kWarpgroupWarps).run();
  } else {
    set_registers<Config::kLaunchRegisters, Config::kProducerRegisters>();
    if (warp == 3) {
      if (Config::gathers(params)) relay_gathered<Config>(shared);
    } else if (warp == 2) {
      fetch_steps<Config, false>(params, shared, shared.v, shared.v_ring, shared.v_gathered);
    } else if (warp == 1) {
      fetch_steps<Config, true>(params, shared, shared.k, shared.k_ring, shared.k_gathered);
    } else {
      Finder<Config>(params, shared).run();
    }
  }
  if (Config::kPaired) sync_pair();
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Scoring scoring) {
  attend<Config>(params, scoring);
}

template <typename Config>
__global__ void __cluster_dims__(2) __launch_bounds__(Config::kThreads, 1)
    paired_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Scoring scoring) {
  attend<Config>(params, scoring);
}

// Unlike a memset, it lets the kernel that follows start at once.
__global__ void zero(unsigned* counter) {
  let_next_kernel_start();
  *counter = 0;
}

template <typename Config>
void launch_config(auto kernel, const ForwardParams& params, cudaStream_t stream) {
  launch(kernel,
         {.name = "attention",
          .blocks = std::int64_t{Config::kBlocks} * params.bundles.teams,
          .threads = Config::kThreads,
          .shared_bytes = sizeof(typename Config::Shared),
          .stream = stream,
          .overlaps = params.claims != nullptr},
         params, Scoring(params.problem));
}

}  // namespace

void launch_forward(Width width, const ForwardParams& params, cudaStream_t stream) {
  if (params.claims != nullptr) launch(zero, {"zeroing a counter", 1, 1, 0, stream}, params.claims);
  instantiate(params.problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    if constexpr (!forward_shape(kWidth).softmax_bound()) {
      using Paired = ForwardConfig<T, kWidth, Variant::kPaired>;
      if (params.paired) return launch_config<Paired>(paired_kernel<Paired>, params, stream);
    }
    using Plain = ForwardConfig<T, kWidth, Variant::kPlain>;
    using General = ForwardConfig<T, kWidth, Variant::kGeneral>;
    if (params.plain) {
      launch_config<Plain>(forward_kernel<Plain>, params, stream);
    } else {
      launch_config<General>(forward_kernel<General>, params, stream);
    }
  });
}

}  // namespace headwater::attention::cuda::hopper
