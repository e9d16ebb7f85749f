// A consumer warp's way from a step's products to P^T and dS^T, for its 16 keys.
#pragma once

#include "ops/attention/cuda/hopper/backward/tile.cuh"

namespace headwater::attention::cuda::hopper {

template <typename Config>
class StepScores {
 public:
  static constexpr int kFragments = Config::kScoredQueries / kFragmentSize;

  // `row` counts from the tile's first key, and `column` from a step's first query.
  HW_DEVICE StepScores(const BackwardParams& params, const Scoring& scoring, typename Config::Shared& shared,
                       const BackwardTile& tile, int row, int column)
      : params_(params),
        scoring_(scoring),
        shared_(shared),
        tile_(tile),
        row_(row),
        column_(column),
        unmasked_(unmasked_blocks()) {}

  // Reads ahead what the step needs first. After a tile's last step it reads that step's stage again,
  // which the warp has not released yet: a branch round the reads would keep the old values in registers.
  HW_DEVICE void await_queries(int step, bool exists = true) {
    if (exists) shared_.query_ring.wait(step);
    const auto& statistics = shared_.statistics[shared_.query_ring.stage(exists ? step : step - 1)];
    plain_ = statistics.plain;
#pragma unroll
    for (int n = 0; n < kEarlyFragments; ++n) lse_[n] = statistics.lse.load(column(n));
  }

  HW_DEVICE BlockSums sums_of(const BackwardStep& step) const {
    return {step.index, shared_.statistics[shared_.query_ring.stage(step.number)].sums.broadcast()};
  }

  // The scores and dp have been committed in that order, and kLater products after them. idle() is called
  // while dp may still be running.
  template <int kLater, typename Idle>
  HW_DEVICE void differentiate(const BackwardStep& step, Fragment (&scores)[kFragments],
                               Fragment (&dp)[kFragments], Left (&p)[kFragments], Left (&ds)[kFragments],
                               Idle idle) const {
    const auto& statistics = shared_.statistics[shared_.query_ring.stage(step.number)];
    const bool masked = !unmasked_.contains(step.block);
    const int query = step.block * Config::kQueries + column_;
    const auto round = [&](int n) {
      p[n] = narrow<typename Config::T>(scores[n]);
      ds[n] = narrow<typename Config::T>(dp[n]);
    };
    finish_products<kLater + 1>(scores);

    if (plain_) {
      if (masked) apply_mask(scores, band(), query);
      PerColumn delta[kEarlyFragments];
#pragma unroll
      for (int n = 0; n < kEarlyFragments; ++n) delta[n] = statistics.delta.load(column(n));
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        scores[n] = plain_weights(scores[n], scoring_.unit * kLog2E,
                                  n < kEarlyFragments ? lse_[n] : statistics.lse.load(column(n)));
      }
      pin(scores);
      idle();
      finish_products<kLater>(scores, dp);
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        dp[n] = plain_gradients(scores[n], dp[n],
                                n < kEarlyFragments ? delta[n] : statistics.delta.load(column(n)));
        round(n);
      }
      return;
    }

    ScoreSite site{band(), {{statistics.slope, statistics.slope}}, 0, {}, masked};
    const DropoutParams& dropout = params_.problem.dropout;
    idle();
    finish_products<kLater>(dp);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      site.column = query + n * kFragmentSize;
      if (dropout) site.random = transpose(draw_fragment(statistics.dropout, site.column, first_key()));
      cuda::differentiate(scores[n], dp[n], scoring_, dropout, site, statistics.lse.load(column(n)),
                          statistics.delta.load(column(n)));
      round(n);
    }
  }

 private:
  static constexpr int kEarlyFragments = std::min(kFragments, 4);  // whose statistics there are registers for

  HW_DEVICE int column(int fragment) const { return column_ + fragment * kFragmentSize; }
  HW_DEVICE int first_key() const { return tile_.keys.begin + row_; }

  HW_DEVICE Band band() const {
    return Band::of_keys(tile_.extent, first_key() + Fragment::row(0), first_key() + Fragment::row(2));
  }

  // The blocks whose queries all see all of the keys.
  HW_DEVICE Interval unmasked_blocks() const {
    const Interval common = tile_.extent.queries_seeing({first_key() + kFragmentSize - 1, first_key() + 1});
    const bool whole = first_key() + kFragmentSize <= tile_.extent.key_count();
    return {ceil_div(common.begin, Config::kQueries), whole ? max(common.end, 0) / Config::kQueries : 0};
  }

  const BackwardParams& params_;
  const Scoring& scoring_;
  typename Config::Shared& shared_;
  const BackwardTile& tile_;
  int row_, column_;
  Interval unmasked_;
  bool plain_ = false;
  PerColumn lse_[kEarlyFragments];
};

}  // namespace headwater::attention::cuda::hopper
