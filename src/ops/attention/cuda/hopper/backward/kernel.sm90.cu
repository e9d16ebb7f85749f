// The backward pass on Hopper. A tile is 128 keys, and each of its steps over the queries makes
//
//   S^T = K Q^T     dP^T = V dO^T     P^T and dS^T, as in score_gradients.cuh
//   dV += P^T dO    dK += dS^T Q      dQ^T += K^T dS^T
//
// dV and dK stay in registers, and dQ is added to fp32 sums in global memory. Blocks are persistent, so that
// a tile's first operands arrive while the tile before is written. One warpgroup produces, and two consume.
//
//   warp 0        claims the tiles, and fetches their operands                 producers.cuh
//   warps 1, 2    keep the additions to dQ in order, if deterministic          producers.cuh
//   warp 3        passes dS^T on to the products, and to a pair's other block  producers.cuh
//   warps 4-11    consume                                                      *_consumer.cuh
#include "cuda/overlap.cuh"
#include "ops/attention/cuda/hopper/backward/lone_consumer.cuh"
#include "ops/attention/cuda/hopper/backward/paired_consumer.cuh"
#include "ops/attention/cuda/hopper/backward/producers.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"

namespace headwater::attention::cuda::hopper {
namespace {

template <typename Config>
HW_DEVICE void init_barriers(const BackwardParams& params, typename Config::Shared& shared) {
  constexpr int kConsumerWarps = Config::kGroups * kWarpgroupWarps;
  // A tile is read by the consumers and warp 3, and by warps 1 and 2 if they run.
  shared.tile_ring.init(kWarpSize, (kConsumerWarps + (params.problem.deterministic ? 3 : 1)) * kWarpSize);
  shared.key_ring.init(1, kConsumerWarps);
  shared.query_ring.init(1, kConsumerWarps * kWarpSize);
  for (Barrier& stored : shared.ds_stored) stored.init_for_threads(kConsumerWarps);
  for (Barrier& readable : shared.ds_readable) readable.init_for_threads(1);
  shared.permits.init(1, 1);
  for (Barrier& added : shared.added) added.init_for_threads(kConsumerWarps);
  if constexpr (Config::kPaired) {
    shared.fetchers.init();
    shared.relays.init();
  }
  publish_to_products();
}

template <typename Config>
__global__ void __cluster_dims__(Config::kBlocks) __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params, const __grid_constant__ Scoring scoring) {
  using Consumer = std::conditional_t<Config::kPaired, PairedConsumer<Config>, LoneConsumer<Config>>;
  auto& shared = pinned_shared_memory<typename Config::Shared>();
  if (threadIdx.x == 0) init_barriers<Config>(params, shared);
  Config::kPaired ? sync_pair() : __syncthreads();
  // It does not let the next kernel start early, whose blocks would crowd onto any idle multiprocessors.
  wait_for_previous_kernel();

  const int warp = warp_id();
  if (warp < kWarpgroupWarps) {
    set_registers<Config::kLaunchRegisters, Config::kProducerRegisters>();
    if (warp == 0) Fetcher<Config>(params, shared).run();
    if (warp == 1 && params.problem.deterministic) await_turns<Config>(params, shared);
    if (warp == 2 && params.problem.deterministic) pass_turns<Config>(params, shared);
    if (warp == 3) relay_ds<Config>(params, shared);
  } else {
    set_registers<Config::kLaunchRegisters, Config::kConsumerRegisters>();
    shared.for_each_tile([&](const BackwardTile& tile, unsigned number, const Interval& steps) {
      Consumer(params, scoring, shared, tile, warp - kWarpgroupWarps).run(number, steps);
    });
  }
  if (Config::kPaired) sync_pair();
}

}  // namespace

void launch_backward(Width width, const BackwardParams& params, int blocks, cudaStream_t stream) {
  instantiate(params.problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    using Config = BackwardConfig<T, kWidth>;
    launch(backward_kernel<Config>,
           {.name = "attention's gradients",
            .blocks = blocks,
            .threads = Config::kThreads,
            .shared_bytes = sizeof(typename Config::Shared),
            .stream = stream,
            .overlaps = true},
           params, Scoring(params.problem));
  });
}

}  // namespace headwater::attention::cuda::hopper
