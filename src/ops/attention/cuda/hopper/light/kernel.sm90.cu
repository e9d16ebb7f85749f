// The forward pass on Hopper, for calls whose time would mostly go into starting the persistent kernel's
// pipeline, and for narrow heads, where that has too few warps to hide the softmax. For each step,
//
//   S = Q K^T,   P = softmax(S) so far,   O += P V
//
// and each of these waits for the one before. Several blocks share a multiprocessor, so one's softmax runs
// under another's products. There are no producers, which would take their registers: two warps fetch the
// later steps while they wait for their own products. A block takes one tile, or a bundle of short ones.
#include "cuda/overlap.cuh"
#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "ops/attention/cuda/hopper/forward/key_copies.cuh"
#include "ops/attention/cuda/hopper/forward/rows.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"
#include "ops/attention/cuda/hopper/light/bundle.cuh"
#include "ops/attention/cuda/hopper/light/shape.h"
#include "ops/attention/cuda/hopper/sync.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::hopper::light {
namespace {

template <typename Element, Width kWidth, Form kForm, bool kWithOptions>
struct LightConfig {
  using T = Element;
  static constexpr Shape kShape = shape_of(kWidth, kForm);
  static constexpr int kKeyDim = forward_shape(kWidth).key_dim;
  static constexpr int kValueDim = forward_shape(kWidth).value_dim;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kWarps = kShape.groups * kWarpgroupWarps;
  // The steps that are fetched at the start. A spare stage lets one warpgroup fall behind the other.
  static constexpr int kAhead = kShape.groups > 1 ? kStages - 1 : kStages;
  static constexpr bool kOptions = kWithOptions;
  static constexpr bool kBundles = kForm != Form::kLean;

  // The warps that have a job beside attending.
  static constexpr int kFinder = 0;
  static constexpr int kKeyFetcher = 1;
  static constexpr int kValueFetcher = 2;
  static constexpr int kQueryFetcher = 3;

  struct Shared {
    WideTile<kShape.rows(), kKeyDim> q;
    WideTile<kKeys, kKeyDim> k[kStages];
    WideTile<kKeys, kValueDim> v[kStages];
    Bundle<kBundles ? kMostTiles : 1> bundle;
    Ring<1> q_ring;
    Ring<kStages> k_ring, v_ring;
  };
  // The driver takes 1 KB more for each block.
  static_assert(kBlocks * (sizeof(Shared) + 1024) <= kHopperSharedBytes + 1024);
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

  // An item is a step, counted through all the block's tiles.
  HW_DEVICE void run(int items) {
    keys_to_fetch_ = warp_ == Config::kKeyFetcher ? items : 0;
    values_to_fetch_ = warp_ == Config::kValueFetcher ? items : 0;
    fetch_own_queries();
#pragma unroll 1
    for (int item = 0; item < Config::kAhead; ++item) {
      fetch_keys(item);
      if (item + 1 < Config::kAhead) fetch_values(item);
    }

#pragma unroll 1
    for (bool more = true; more;) {
      attend();
      const ForwardRows finished = rows();
      number_ = __shfl_sync(kAllLanes, number_ + 1, 0);  // or the old number is kept too, and spills
      more = Config::kBundles && number_ < tile_count();
      if (more) fetch_own_queries();
      const RowTotals totals = softmax_.totals(scoring_.unit);
      finished.write_output<T>(o_, totals.factor);
      finished.write_lse(totals.lse);
      __syncwarp();
    }
  }

 private:
  HW_DEVICE const ForwardTile& tile() const { return shared_.bundle.tiles[number_]; }
  HW_DEVICE int tile_count() const { return __shfl_sync(kAllLanes, shared_.bundle.count, 0); }
  HW_DEVICE ForwardRows rows() const { return {params_, tile(), warp_}; }
  HW_DEVICE int first_key(int step) const { return tile().keys.begin + step * Config::kKeys; }

  // One loop takes every step. With a second one for those without a mask, it is 3% slower.
  HW_DEVICE void attend() {
    const int steps = __shfl_sync(kAllLanes, tile().steps, 0);
    const Interval unmasked{__shfl_sync(kAllLanes, tile().unmasked.begin, 0),
                            __shfl_sync(kAllLanes, tile().unmasked.end, 0)};
    softmax_ = {};
#pragma unroll
    for (Fragment& part : o_) part = {};
    shared_.q_ring.wait(number_);
    int step = 0;
#pragma unroll 1
    do {
      Scores scores;
      score(scores, step, !unmasked.contains(step));
      if constexpr (Config::kBundles) shared_.q_ring.release(number_, step + 1 == steps);
      Weights weights;
      weigh(weights, scores, step);
      add_output(weights);
      ++item_;
    } while (++step < steps);
  }

  HW_DEVICE void score(Scores& scores, int step, bool masked) {
    shared_.k_ring.wait(item_);
    begin_products(scores);
    multiply_rows<T>(scores, shared_.q, warp_ / kWarpgroupWarps * kGroupRows,
                     shared_.k[shared_.k_ring.stage(item_)]);
    commit_products();
    fetch_values(item_ + Config::kAhead - 1);
    const Visible visible = masked ? Visible(rows().band(), first_key(step)) : Visible();
    shared_.v_ring.wait(item_);  // later, its branch would split the softmax
    finish_products(scores);

    if (Config::kOptions && !scoring_.plain)
      scoring_.finish(scores, rows().band(), scoring_.alibi ? rows().slopes() : PerRow{}, first_key(step));
    if (masked) visible.select(scores);
  }

  // ptxas would put off the weights' sum, and run out of registers for its terms. So the release waits for
  // it, under a condition that always holds.
  HW_DEVICE void weigh(Weights& weights, Scores& scores, int step) {
    softmax_.absorb_beside(o_, scores, scoring_.unit, step == 0);
    shared_.k_ring.release(item_, !(softmax_.own_sum() < 0.0F));
#pragma unroll
    for (int n = 0; n < kFragments; ++n) weights[n] = narrow<T>(scores[n]);
    if (Config::kOptions && params_.problem.dropout) rows().drop(weights, first_key(step));
  }

  HW_DEVICE void add_output(const Weights& weights) {
    begin_products(o_);
    multiply_columns<T>(o_, weights, shared_.v[shared_.v_ring.stage(item_)]);
    commit_products();
    fetch_keys(item_ + Config::kAhead);
    finish_products(o_);
    release(shared_.v_ring, item_);
  }

  // Shared memory has room for one tile's queries, so those of the next are brought as far as L2.
  HW_DEVICE void fetch_own_queries() {
    if (warp_ != Config::kQueryFetcher) return;
    const bool has_next = Config::kBundles && number_ + 1 < tile_count();
    Barrier& loaded = Config::kBundles ? shared_.q_ring.acquire(number_) : shared_.q_ring.full(0);
    if (elect_one()) {
      fetch_queries(shared_.q, params_, tile(), loaded);
      if (has_next) {
        const ForwardTile& next = shared_.bundle.tiles[number_ + 1];
        prefetch_tokens<Config::kKeyDim>(params_.q, next.first_query(), next.queries.size());
      }
    }
    __syncwarp();
  }

  HW_DEVICE void fetch_keys(int item) {
    if (__builtin_expect(item < keys_to_fetch_, 0))
      fetch(shared_.k, shared_.k_ring, KeySource::of_keys(params_), item);
  }

  HW_DEVICE void fetch_values(int item) {
    if (__builtin_expect(item < values_to_fetch_, 0))
      fetch(shared_.v, shared_.v_ring, KeySource::of_values(params_), item);
  }

  HW_DEVICE void fetch(auto& buffers, Ring<Config::kStages>& ring, const KeySource& source, int item) {
    const KeyRun run = cursor_.advance(shared_.bundle.tiles);
    const auto acquire = [&]() -> Barrier& { return ring.acquire(item); };
    fetch_boxes<Config::kOptions>(buffers[ring.stage(item)], source, run, acquire);
    __syncwarp();
  }

  const ForwardParams& params_;
  const Scoring& scoring_;
  typename Config::Shared& shared_;
  int warp_;

  int number_ = 0;  // of the tile
  int item_ = 0;
  int keys_to_fetch_ = 0;  // in items; 0 unless that is this warp's job
  int values_to_fetch_ = 0;
  KeyCursor<Config::kKeys> cursor_;
  Softmax softmax_;
  Fragment o_[Config::kValueDim / kFragmentSize];
};

template <typename Config>
HW_DEVICE void set_up(const ForwardParams& params, typename Config::Shared& shared) {
  prefetch_maps(params);
  shared.q_ring.init(1, Config::kWarps);
  shared.k_ring.init(1, Config::kWarps);
  shared.v_ring.init(1, Config::kWarps);
  publish_to_products();
}

template <typename Config>
__global__ void __launch_bounds__(Config::kWarps* kWarpSize, Config::kBlocks)
    light_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Scoring scoring) {
  auto& shared = pinned_shared_memory<typename Config::Shared>();
  const int warp = warp_id();
  if (warp == Config::kKeyFetcher && elect_one()) set_up<Config>(params, shared);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp == Config::kQueryFetcher) take_head_start(params);
  if (warp == Config::kFinder) shared.bundle.template find<Config>(params);
  __syncthreads();

  const int items = __shfl_sync(kAllLanes, shared.bundle.steps, 0);
  if (items > 0) LightWarp<Config>(params, scoring, shared, warp).run(items);
}

template <typename Config>
void launch_config(const ForwardParams& params, cudaStream_t stream) {
  launch(light_kernel<Config>,
         {.name = "attention's light kernel",
          .blocks = params.bundles.count(params.tile_count),
          .threads = Config::kWarps * kWarpSize,
          .shared_bytes = sizeof(typename Config::Shared),
          .stream = stream,
          .overlaps = true},
         params, Scoring(params.problem));
}

// The lean form would gain too little from a kernel for plain calls.
template <typename T, Width kWidth, Form kForm>
void launch_form(const ForwardParams& params, cudaStream_t stream) {
  if constexpr (kForm != Form::kLean) {
    if (params.plain) return launch_config<LightConfig<T, kWidth, kForm, false>>(params, stream);
  }
  launch_config<LightConfig<T, kWidth, kForm, true>>(params, stream);
}

}  // namespace

void launch_kernel(Width width, Form form, const ForwardParams& params, cudaStream_t stream) {
  instantiate(params.problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    if constexpr (shape_of(kWidth, Form::kTall).exists()) {
      if (form == Form::kTall) return launch_form<T, kWidth, Form::kTall>(params, stream);
    }
    if constexpr (shape_of(kWidth, Form::kCrowded).exists()) {
      if (form == Form::kCrowded) return launch_form<T, kWidth, Form::kCrowded>(params, stream);
    }
    launch_form<T, kWidth, Form::kLean>(params, stream);
  });
}

}  // namespace headwater::attention::cuda::hopper::light
