// A warp of one of the forward kernel's two consumers: its way through the steps of all the block's tiles.
#pragma once

#include "ops/attention/cuda/hopper/forward/config.cuh"
#include "ops/attention/cuda/hopper/forward/rows.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::hopper {

// The right to issue products, which goes back and forth between the consumers. Where the softmax is the
// limit, they are faster without it.
template <bool kTaken>
class Turns {
 public:
  HW_DEVICE explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }

  HW_DEVICE void wait() const {
    if (kTaken) sync_at<2 * kWarpgroupSize>(kFirstTurn + group_);
  }

  HW_DEVICE void pass() const {
    if (kTaken) arrive_at<2 * kWarpgroupSize>(kFirstTurn + 1 - group_);
  }

 private:
  int group_;
};

template <typename Config>
class ForwardConsumer {
  using T = typename Config::T;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kReleasingFragment = Config::kSoftmaxBound ? 1 : 2;  // see key_release()
  using Scores = Fragment[kKeys / kFragmentSize];

 public:
  HW_DEVICE ForwardConsumer(const ForwardParams& params, const Scoring& scoring,
                            typename Config::Shared& shared, int warp)
      : params_(params),
        scoring_(scoring),
        shared_(shared),
        operands_(Config::kPaired ? as_operands(shared) : shared),
        warp_(warp),
        turns_(warp / kWarpgroupWarps) {}

  // A round takes the simple steps, and then one with every option, which may cross into the next tile. The
  // first round's output is made of nothing, and the last round has no scores. Code of their own would cost a
  // short call more, in misses of the instruction cache.
  HW_DEVICE void run() {
    for (bool more = true; more;) {
      while (is_simple()) take_simple_step();

      const bool crossing = steps_left_ == 0;
      more = !crossing || open_tile();
      Scores scores;
      begin_step(scores, more);
      const PerRow factors = crossing ? close_tile() : PerRow{};
      Rescale rescale = weigh(scores, more, crossing);
      rescale.needed &= !crossing;
      end_step(scores, rescale);
      if (drops()) rows(number_).drop(weights_, first_key());
      if (crossing && number_ > 0) write_tile(factors);
    }
  }

 private:
  struct Rescale {
    bool needed;
    PerRow factors;
  };

  HW_DEVICE ForwardRows rows(unsigned number) const { return {params_, shared_.tile(number), warp_}; }
  HW_DEVICE int first_key() const { return shared_.tile(number_).keys.begin + steps_left_ * kKeys; }

  HW_DEVICE bool drops() const { return Config::kOptions && params_.problem.dropout; }
  HW_DEVICE bool finishes() const { return Config::kOptions && !scoring_.plain; }

  // Whether the next step needs no mask and no other option, and does not release the queries.
  HW_DEVICE bool is_simple() const { return simple_.contains(steps_left_ - 1); }

  HW_DEVICE bool open_tile() {
    steps_left_ = shared_.steps_of(++number_);
    if (steps_left_ == 0) return false;
    const Interval& unmasked = shared_.tile(number_).unmasked;
    unmasked_ = {__shfl_sync(kAllLanes, unmasked.begin, 0), __shfl_sync(kAllLanes, unmasked.end, 0)};
    simple_ = {max(unmasked_.begin, Config::kQueriesInRegisters ? 0 : 1),
               !finishes() && !drops() ? unmasked_.end : 0};
    shared_.q_ring.wait(number_);
    if constexpr (Config::kQueriesInRegisters) {
#pragma unroll
      for (int i = 0; i < Config::kKeyDim / kFragmentSize; ++i) {
        const auto& panel = shared_.queries(number_).panels[i / 4];
        q_[i] = load<Left>(panel, warp_ * kFragmentSize, i % 4 * kFragmentSize);
      }
      release(shared_.q_ring, number_);
    }
    return true;
  }

  HW_DEVICE void take_simple_step() {
    Scores scores;
    begin_step(scores);
    finish_products<1>(scores);
    if constexpr (Config::kSoftmaxBound) {
      Scores weights;
      const bool held = softmax_.try_absorb(scores, scoring_.unit, weights, key_release());
      end_step(weights, {});
      if (__builtin_expect(!held, 0)) keep(scores, {true, softmax_.absorb_rising(scores, scoring_.unit)});
    } else {
      end_step(scores, absorb(scores));
    }
  }

  // Issues this step's scores, and then the output of the step before.
  HW_DEVICE void begin_step(Scores& scores, bool with_scores = true) {
    shared_.k_ring.wait(item_);
    turns_.wait();
    if (with_scores) issue_scores(scores);
    issue_output();
    turns_.pass();
    --steps_left_;
  }

  HW_DEVICE void issue_scores(Scores& scores) {
    begin_products(scores);
    const auto& k = operands_.k[shared_.k_ring.stage(item_)];
    if constexpr (Config::kQueriesInRegisters) {
      multiply_rows<T>(scores, q_, k);
    } else {
      multiply_rows<T>(scores, operands_.q[shared_.q_ring.stage(number_)],
                       warp_ / kWarpgroupWarps * kGroupRows, k);
    }
    commit_products();
  }

  HW_DEVICE void issue_output() {
    if (!Config::kSoftmaxBound) shared_.v_ring.wait(item_);
    begin_products(o_);
    multiply_columns<T>(o_, weights_, operands_.v[shared_.v_ring.stage(item_)], 0, accumulate_);
    commit_products();
    accumulate_ = true;
  }

  // ptxas would wait for the output as early as it can. It keeps that wait behind this release, though, whose
  // condition always holds but is known only part of the way through the softmax.
  HW_DEVICE auto key_release() {
    return [this](int fragment, float sum) {
      if (fragment == kReleasingFragment) shared_.k_ring.release(item_, !(sum < 0.0F));
    };
  }

  HW_DEVICE Rescale absorb(Scores& scores, bool first = false) {
    Rescale rescale;
    rescale.needed = softmax_.absorb(scores, scoring_.unit, rescale.factors, key_release(), first);
    return rescale;
  }

  // Waits for the scores, and absorbs them with every option. It reads the tile while the products still run.
  HW_DEVICE Rescale weigh(Scores& scores, bool exist, bool first) {
    const bool masked = !unmasked_.contains(steps_left_);
    const Visible visible = masked ? Visible(rows(number_).band(), first_key()) : Visible();
    const PerRow slopes = Config::kOptions && scoring_.alibi && exist ? rows(number_).slopes() : PerRow{};

    finish_products<1>(scores);
    if (!exist) return {};
    if (!Config::kQueriesInRegisters && steps_left_ == 0) shared_.q_ring.release(number_);
    if (finishes()) scoring_.finish(scores, rows(number_).band(), slopes, first_key());
    if (masked) visible.select(scores);
    return absorb(scores, first);
  }

  HW_DEVICE void end_step(Scores& weights, const Rescale& rescale) {
    finish_products(o_, weights);
    shared_.v_ring.release(item_);
    ++item_;
    keep(weights, rescale);
  }

  HW_DEVICE void keep(const Scores& weights, const Rescale& rescale) {
#pragma unroll
    for (int i = 0; i < kKeys / kFragmentSize; ++i) weights_[i] = narrow<T>(weights[i]);
    if (__builtin_expect(rescale.needed, 0)) {
#pragma unroll
      for (int n = 0; n < Config::kValueDim / kFragmentSize; ++n) o_[n] = o_[n] * rescale.factors;
    }
  }

  // Of the tile before: writes its lse, starts afresh, and returns what normalises its output.
  HW_DEVICE PerRow close_tile() {
    const RowTotals totals = softmax_.totals(scoring_.unit);
    if (number_ > 0) rows(number_ - 1).write_lse(totals.lse);
    softmax_ = {};
    accumulate_ = false;
    return totals.factor;
  }

  HW_DEVICE void write_tile(const PerRow& factors) {
    rows(number_ - 1).template write_output<T>(o_, factors);
    release(shared_.tile_ring, number_ - 1);
    __syncwarp();
  }

  const ForwardParams& params_;
  const Scoring& scoring_;
  typename Config::Shared& shared_;
  const typename Config::Shared& operands_;
  int warp_;  // among the consumers
  Turns<!Config::kSoftmaxBound> turns_;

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

}  // namespace headwater::attention::cuda::hopper
