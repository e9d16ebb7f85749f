// The forward pass on Hopper. For each step over a tile's keys:
//
//   S = Q K^T,   P = softmax(S) so far,   O += P V
//
// Blocks are persistent. One warpgroup produces, and each of the others owns 64 of a tile's rows. A consumer
// issues one step's S together with the step before's O, and then works on the softmax; the consumers take
// turns at issuing, so that one's softmax runs under another's products. This pipeline never drains: a tile's
// last O is issued with the next tile's first S.
#include "ops/attention/cuda/hopper/forward_producers.cuh"
#include "ops/attention/cuda/hopper/forward_rows.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::hopper {
namespace {

// The right to issue products, which goes round the consumers.
template <typename Config>
class Turns {
 public:
  HW_DEVICE explicit Turns(int group) : group_(group) {
    if (group == Config::kGroups - 1) pass();
  }

  HW_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * kWarpgroupSize) : "memory");
  }

  HW_DEVICE void pass() const {
    const int next = group_ + 1 == Config::kGroups ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroupSize) : "memory");
  }

 private:
  int group_;
};

template <typename Config>
class Consumer {
  using T = typename Config::T;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kReleasingFragment = 2;
  using Scores = Fragment[kKeys / kFragmentSize];

 public:
  HW_DEVICE Consumer(const ForwardParams& params, const Scoring& scoring, typename Config::Shared& shared,
                     int warp)
      : params_(params), scoring_(scoring), shared_(shared), warp_(warp), turns_(warp / kWarpgroupWarps) {}

  HW_DEVICE void run() {
    if (!open_tile()) return;
    Scores first;
    begin_step<false>(first);
    end_step<false>(first, weigh(first));
    drop_weights();

    while (true) {
      while (is_simple()) {
        Scores scores;
        begin_step(scores);
        finish_products<1>(scores);
        const Rescale rescale = absorb(scores);
        end_step(scores, rescale);
      }

      const bool crossing = steps_left_ == 0;
      if (crossing && !open_tile()) break;
      Scores scores;
      begin_step(scores);
      const PerRow factors = crossing ? close_tile() : PerRow{};
      Rescale rescale = weigh(scores);
      rescale.needed &= !crossing;
      end_step(scores, rescale);
      drop_weights();
      if (crossing) write_tile(factors);
    }

    turns_.wait();
    issue_output();
    turns_.pass();
    const PerRow factors = close_tile();
    finish_products(o_);
    write_tile(factors);
  }

 private:
  struct Rescale {
    bool needed;
    PerRow factors;
  };

  HW_DEVICE ForwardRows rows(unsigned number) const { return {params_, shared_.tile(number), warp_}; }
  HW_DEVICE int first_key() const { return shared_.tile(number_).keys.begin + steps_left_ * kKeys; }

  // Whether the next step needs no mask and no other option, and does not release the queries.
  HW_DEVICE bool is_simple() const { return simple_.contains(steps_left_ - 1); }

  HW_DEVICE bool open_tile() {
    steps_left_ = shared_.steps_of(++number_);
    if (steps_left_ == 0) return false;
    const Interval& unmasked = shared_.tile(number_).unmasked;
    unmasked_ = {__shfl_sync(kAllLanes, unmasked.begin, 0), __shfl_sync(kAllLanes, unmasked.end, 0)};
    simple_ = {max(unmasked_.begin, Config::kQueriesInRegisters ? 0 : 1),
               scoring_.plain && !params_.problem.dropout ? unmasked_.end : 0};
    shared_.q_ring.wait(number_);
    if constexpr (Config::kQueriesInRegisters) {
#pragma unroll
      for (int i = 0; i < Config::kKeyDim / kFragmentSize; ++i)
        q_[i] = load<Left>(shared_.q.panels[i / 4], warp_ * kFragmentSize, i % 4 * kFragmentSize);
      __syncwarp();
      shared_.q_ring.release(number_);
    }
    return true;
  }

  // Issues this step's scores, and then the output of the step before.
  template <bool kOutput = true>
  HW_DEVICE void begin_step(Scores& scores) {
    shared_.k_ring.wait(item_);
    turns_.wait();
    begin_products(scores);
    const auto& k = shared_.k[shared_.k_ring.stage(item_)];
    if constexpr (Config::kQueriesInRegisters) {
      multiply_rows<T>(scores, q_, k);
    } else {
      multiply_rows<T>(scores, shared_.q, warp_ / kWarpgroupWarps * kGroupRows, k);
    }
    commit_products();
    if (kOutput) {
      issue_output();
    } else {
      commit_products();
    }
    turns_.pass();
    --steps_left_;
  }

  HW_DEVICE void issue_output() {
    shared_.v_ring.wait(item_ - 1);
    begin_products(o_);
    multiply_columns<T>(o_, weights_, shared_.v[shared_.v_ring.stage(item_ - 1)], 0, accumulate_);
    commit_products();
    accumulate_ = true;
  }

  HW_DEVICE Rescale absorb(Scores& scores) {
    Rescale rescale;
    // ptxas would wait for the output as early as it can. It keeps that wait behind this release, though,
    // whose condition always holds but is known only part of the way through the softmax.
    rescale.needed = softmax_.absorb(scores, scoring_.unit, rescale.factors, [&](int fragment, float sum) {
      if (fragment == kReleasingFragment) shared_.k_ring.release(item_, !(sum < 0.0F));
    });
    return rescale;
  }

  // Waits for the scores, and absorbs them with every option. It reads the tile while the products still run.
  HW_DEVICE Rescale weigh(Scores& scores) {
    const bool masked = !unmasked_.contains(steps_left_);
    const Visible visible = masked ? Visible(rows(number_).band(), first_key()) : Visible();
    const PerRow slopes = scoring_.alibi ? rows(number_).slopes() : PerRow{};

    finish_products<1>(scores);
    if (!Config::kQueriesInRegisters && steps_left_ == 0) shared_.q_ring.release(number_);
    if (!scoring_.plain) scoring_.finish(scores, rows(number_).band(), slopes, first_key());
    if (masked) visible.select(scores);
    return absorb(scores);
  }

  template <bool kOutput = true>
  HW_DEVICE void end_step(Scores& weights, const Rescale& rescale) {
    finish_products(o_, weights);
    if (kOutput) shared_.v_ring.release(item_ - 1);
    ++item_;
#pragma unroll
    for (int i = 0; i < kKeys / kFragmentSize; ++i) weights_[i] = narrow<T>(weights[i]);
    if (kOutput && __builtin_expect(rescale.needed, 0)) {
#pragma unroll
      for (int n = 0; n < Config::kValueDim / kFragmentSize; ++n) o_[n] = o_[n] * rescale.factors;
    }
  }

  HW_DEVICE void drop_weights() {
    if (!params_.problem.dropout) return;
    const ForwardTile& tile = shared_.tile(number_);
    drop(weights_, params_.problem.dropout, tile.dropout, tile.queries.begin + warp_ * kFragmentSize,
         first_key());
  }

  // Of the tile before: writes its lse, starts afresh, and returns what normalises its output.
  HW_DEVICE PerRow close_tile() {
    const RowTotals totals = softmax_.totals(scoring_.unit);
    rows(number_ - 1).write_lse(totals.lse);
    softmax_ = {};
    accumulate_ = false;
    return totals.factor;
  }

  HW_DEVICE void write_tile(const PerRow& factors) {
    rows(number_ - 1).template write_output<T>(o_, factors);
    __syncwarp();
    shared_.tile_ring.release(number_ - 1);
  }

  const ForwardParams& params_;
  const Scoring& scoring_;
  typename Config::Shared& shared_;
  int warp_;  // among the consumers
  Turns<Config> turns_;

  unsigned number_ = ~0U;  // of the tile whose scores come next
  unsigned item_ = 0;      // counts the steps of all tiles
  int steps_left_ = 0;
  Interval unmasked_, simple_;  // of the steps
  bool accumulate_ = false;     // the output is not that of an earlier tile
  Softmax softmax_;
  Left q_[Config::kKeyDim / kFragmentSize];
  Left weights_[kKeys / kFragmentSize];
  Fragment o_[Config::kValueDim / kFragmentSize];
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Scoring scoring) {
  auto& shared = pinned_shared_memory<typename Config::Shared>();
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = Config::kGroups * kWarpgroupWarps;
    shared.tile_ring.init(1, kConsumerWarps + (params.gathers ? 3 : 2));
    shared.q_ring.init(1, kConsumerWarps);
    shared.k_ring.init(1, kConsumerWarps);
    shared.v_ring.init(1, kConsumerWarps);
    for (Barrier& gathered : shared.k_gathered) gathered.init(1);
    for (Barrier& gathered : shared.v_gathered) gathered.init(1);
    shared.running_low.init(1);
    publish_to_products();
  }
  __syncthreads();

  const int warp = warp_id();
  if (warp < kWarpgroupWarps) {
    set_registers<Config::kLaunchRegisters, Config::kProducerRegisters>();
    if (warp == 0 && elect_one()) find_tiles<Config>(params, shared);
    if (warp == 1) fetch_steps<Config, true>(params, shared, shared.k, shared.k_ring, shared.k_gathered);
    if (warp == 2) fetch_steps<Config, false>(params, shared, shared.v, shared.v_ring, shared.v_gathered);
    if (warp == 3 && params.gathers) relay_gathered<Config>(shared);
  } else {
    set_registers<Config::kLaunchRegisters, Config::kConsumerRegisters>();
    Consumer<Config>(params, scoring, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace

void launch_forward(Width width, const ForwardParams& params, int blocks, cudaStream_t stream) {
  instantiate(params.problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    using Config = ForwardConfig<T, kWidth>;
    launch(forward_kernel<Config>,
           {"attention", blocks, Config::kThreads, sizeof(typename Config::Shared), stream}, params,
           Scoring(params.problem));
  });
}

}  // namespace headwater::attention::cuda::hopper
