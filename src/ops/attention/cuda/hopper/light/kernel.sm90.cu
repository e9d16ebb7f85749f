// The forward pass on Hopper, for calls whose time would mostly go into starting the persistent kernel's
// pipeline, and for narrow heads, where that has too few warps to hide the softmax. For each step,
//
//   S = Q K^T,   P = softmax(S) so far,   O += P V
//
// and each of these waits for the one before. A block takes one tile, and several share a multiprocessor, so
// one's softmax runs under another's products. There are no producers, which would take their registers: two
// warps fetch the later steps while they wait for their own products.
#include "cuda/overlap.cuh"
#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "ops/attention/cuda/hopper/forward/key_copies.cuh"
#include "ops/attention/cuda/hopper/forward/rows.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"
#include "ops/attention/cuda/hopper/light/shape.h"
#include "ops/attention/cuda/hopper/sync.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::hopper::light {
namespace {

template <typename Element, Width kWidth, bool kPaired>
struct LightConfig {
  using T = Element;
  static constexpr Shape kShape = shape_of(kWidth, kPaired);
  static constexpr int kKeyDim = forward_shape(kWidth).key_dim;
  static constexpr int kValueDim = forward_shape(kWidth).value_dim;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kWarps = kShape.groups * kWarpgroupWarps;
  // The steps that are fetched at the start. A spare stage lets one warpgroup fall behind the other.
  static constexpr int kAhead = kPaired ? kStages - 1 : kStages;

  // The warps that have a job beside attending.
  static constexpr int kFinder = 0;
  static constexpr int kKeyFetcher = 1;
  static constexpr int kValueFetcher = 2;
  static constexpr int kQueryFetcher = 3;

  struct Shared {
    WideTile<kShape.rows(), kKeyDim> q;
    WideTile<kKeys, kKeyDim> k[kStages];
    WideTile<kKeys, kValueDim> v[kStages];
    ForwardTile tile;
    Barrier q_loaded;
    Ring<kStages> k_ring, v_ring;
  };
};

template <typename Config>
class LightWarp {
  using T = typename Config::T;
  static constexpr int kFragments = Config::kKeys / kFragmentSize;
  using Scores = Fragment[kFragments];
  using Weights = Left[kFragments];

 public:
  HW_DEVICE LightWarp(const ForwardParams& params, const Scoring& scoring, typename Config::Shared& shared,
                      int warp)
      : params_(params), scoring_(scoring), shared_(shared), warp_(warp) {}

  HW_DEVICE void run(int steps) {
    const ForwardTile& tile = shared_.tile;
    keys_to_fetch_ = warp_ == Config::kKeyFetcher ? steps : 0;
    values_to_fetch_ = warp_ == Config::kValueFetcher ? steps : 0;
#pragma unroll 1
    for (int step = 0; step < Config::kAhead; ++step) {
      fetch_keys(step);
      if (step + 1 < Config::kAhead) fetch_values(step);
    }

    const Interval unmasked{__shfl_sync(kAllLanes, tile.unmasked.begin, 0),
                            __shfl_sync(kAllLanes, tile.unmasked.end, 0)};
    shared_.q_loaded.wait(0);
    // One loop takes every step. With a second one for those without a mask, it is 3% slower.
    int step = 0;
#pragma unroll 1
    do {
      Scores scores;
      score(scores, step, !unmasked.contains(step));
      Weights weights;
      weigh(weights, scores, step);
      add_output(weights, step);
    } while (++step < steps);

    const RowTotals totals = softmax_.totals(scoring_.unit);
    rows().template write_output<T>(o_, totals.factor);
    rows().write_lse(totals.lse);
  }

 private:
  HW_DEVICE ForwardRows rows() const { return {params_, shared_.tile, warp_}; }
  HW_DEVICE int first_key(int step) const { return shared_.tile.keys.begin + step * Config::kKeys; }

  HW_DEVICE void score(Scores& scores, int step, bool masked) {
    shared_.k_ring.wait(step);
    begin_products(scores);
    multiply_rows<T>(scores, shared_.q, warp_ / kWarpgroupWarps * kGroupRows,
                     shared_.k[shared_.k_ring.stage(step)]);
    commit_products();
    fetch_values(step + Config::kAhead - 1);
    const Visible visible = masked ? Visible(rows().band(), first_key(step)) : Visible();
    shared_.v_ring.wait(step);  // later, its branch would split the softmax
    finish_products(scores);

    if (!scoring_.plain)
      scoring_.finish(scores, rows().band(), scoring_.alibi ? rows().slopes() : PerRow{}, first_key(step));
    if (masked) visible.select(scores);
  }

  // ptxas would put off the weights' sum, and run out of registers for its terms. So the release waits for
  // it, under a condition that always holds.
  HW_DEVICE void weigh(Weights& weights, Scores& scores, int step) {
    softmax_.absorb_beside(o_, scores, scoring_.unit, step == 0);
    shared_.k_ring.release(step, !(softmax_.own_sum() < 0.0F));
#pragma unroll
    for (int n = 0; n < kFragments; ++n) weights[n] = narrow<T>(scores[n]);
    if (params_.problem.dropout) rows().drop(weights, first_key(step));
  }

  HW_DEVICE void add_output(const Weights& weights, int step) {
    begin_products(o_);
    multiply_columns<T>(o_, weights, shared_.v[shared_.v_ring.stage(step)]);
    commit_products();
    fetch_keys(step + Config::kAhead);
    finish_products(o_);
    release(shared_.v_ring, step);
  }

  HW_DEVICE void fetch_keys(int step) {
    if (__builtin_expect(step < keys_to_fetch_, 0))
      fetch(shared_.k, shared_.k_ring, KeySource::of_keys(params_), step);
  }

  HW_DEVICE void fetch_values(int step) {
    if (__builtin_expect(step < values_to_fetch_, 0))
      fetch(shared_.v, shared_.v_ring, KeySource::of_values(params_), step);
  }

  HW_DEVICE void fetch(auto& buffers, Ring<Config::kStages>& ring, const KeySource& source, int step) {
    fetch_boxes(buffers[ring.stage(step)], source, KeyRun::of<Config::kKeys>(shared_.tile, step),
                [&]() -> Barrier& { return ring.acquire(step); });
    __syncwarp();
  }

  const ForwardParams& params_;
  const Scoring& scoring_;
  typename Config::Shared& shared_;
  int warp_;

  int keys_to_fetch_ = 0;  // in steps; 0 unless that is this warp's job
  int values_to_fetch_ = 0;
  Softmax softmax_;
  Fragment o_[Config::kValueDim / kFragmentSize];
};

template <typename Config>
HW_DEVICE void set_up(const ForwardParams& params, typename Config::Shared& shared) {
  prefetch_map(params.q);
  prefetch_map(params.k);
  prefetch_map(params.v);
  shared.q_loaded.init_for_threads(1);
  shared.k_ring.init(1, Config::kWarps);
  shared.v_ring.init(1, Config::kWarps);
  publish_to_products();
}

template <int kKeys>
HW_DEVICE void find_tile(const ForwardParams& params, ForwardTile& tile) {
  // With the rest of the order known, there is less to divide.
  const Order order{params.order.block, params.order.lanes, params.order.section};
  const Place place = order.place(params.problem.queries.sequences, params.tile_count - 1 - blockIdx.x);
  const Extent extent = params.problem.extent(place.sequence);
  tile.steps = 0;
  if (place.first >= 0 && place.first < extent.query_count())
    describe_tile<kKeys>(params, place, extent, tile);
}

template <typename Config>
__global__ void __launch_bounds__(Config::kWarps* kWarpSize, Config::kBlocks)
    light_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Scoring scoring) {
  auto& shared = pinned_shared_memory<typename Config::Shared>();
  const int warp = warp_id();
  if (warp == Config::kKeyFetcher && elect_one()) set_up<Config>(params, shared);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp == Config::kFinder && elect_one()) find_tile<Config::kKeys>(params, shared.tile);
  __syncthreads();

  const int steps = __shfl_sync(kAllLanes, shared.tile.steps, 0);
  if (steps == 0) return;
  if (warp == Config::kQueryFetcher && elect_one())
    fetch_queries(shared.q, params, shared.tile, shared.q_loaded);
  __syncwarp();
  LightWarp<Config>(params, scoring, shared, warp).run(steps);
}

template <typename Config>
void launch_config(const ForwardParams& params, cudaStream_t stream) {
  launch(light_kernel<Config>,
         {.name = "attention's light kernel",
          .blocks = params.tile_count,
          .threads = Config::kWarps * kWarpSize,
          .shared_bytes = sizeof(typename Config::Shared),
          .stream = stream,
          .overlaps = true},
         params, Scoring(params.problem));
}

}  // namespace

void launch_kernel(Width width, bool paired, const ForwardParams& params, cudaStream_t stream) {
  instantiate(params.problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    if constexpr (can_pair(kWidth)) {
      if (paired) return launch_config<LightConfig<T, kWidth, true>>(params, stream);
    }
    launch_config<LightConfig<T, kWidth, false>>(params, stream);
  });
}

}  // namespace headwater::attention::cuda::hopper::light
