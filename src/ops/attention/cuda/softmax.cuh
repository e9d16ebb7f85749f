// The online softmax of a warp's 16 rows, a block of columns at a time.
//
// Weights are exp(score - peak). A row's peak follows its maximum only once that is 2^8 times higher, as in
// FlashAttention-4, so the output is seldom rescaled. No row's bits depend on another row.
#pragma once

#include "cuda/lanes.cuh"
#include "ops/attention/cuda/scores.cuh"

namespace headwater::attention::cuda {

// A row's end: what normalises its output, and its log-sum-exp.
struct RowTotals {
  PerRow factor;
  PerRow lse;
};

class Softmax {
 public:
  // Turns scores / scale into weights. If it returns true, which the whole warp does together, the output so
  // far must be multiplied by `rescale`.
  template <int kCount>
  HW_DEVICE bool absorb(Fragment (&scores)[kCount], float scale, PerRow& rescale) {
    const float log2_scale = scale * kLog2E;
    const PerRow top = row_maxima(scores);
    const auto outgrown = [&](int row) { return (top.x[row] - peak_.x[row]) * log2_scale > kHeadroom; };
    const bool moved = __any_sync(kAllLanes, outgrown(0) || outgrown(1) || remote_);
    if (moved) {
      remote_ = false;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float highest = max_lanes<4>(top.x[row]);
        const bool rises = (highest - peak_.x[row]) * log2_scale > kHeadroom;
        rescale.x[row] = rises ? exp2_fast((peak_.x[row] - highest) * log2_scale) : 1.0F;
        if (rises) peak_.x[row] = highest;
        sum_.x[row] *= rescale.x[row];
      }
      place_origins(scores, log2_scale);
    }
#pragma unroll
    for (Fragment& s : scores) {
      s = generate([&](int i) { return exp2_fast(fmaf(s[i], log2_scale, -origin_[i])); });
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) sum_.x[Fragment::row_slot(i)] += s[i];
    }
    return moved;
  }

  HW_DEVICE RowTotals totals(float scale) const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_lanes<4>(sum_.x[row]);
      totals.factor.x[row] = sum == 0.0F ? 0.0F : reciprocal(sum);
      totals.lse.x[row] = fmaf(__log2f(sum), kLn2, __fmul_rn(peak_.x[row], scale));
    }
    return totals;
  }

 private:
  static constexpr float kHeadroom = 8.0F;
  // Beyond this, rounding peak * log2_scale would show in the weights.
  static constexpr float kRemote = 256.0F;

  // Of the lane's own columns.
  template <int kCount>
  static HW_DEVICE PerRow row_maxima(const Fragment (&scores)[kCount]) {
    Fragment top = scores[0];
#pragma unroll
    for (int n = 1; n < kCount; ++n) top = generate([&](int i) { return fmaxf(top[i], scores[n][i]); });
    const auto of_row = [&](int i) {
      return fmaxf(fmaxf(top[i], top[i + 1]), fmaxf(top[i + 4], top[i + 5]));
    };
    return {{of_row(0), of_row(2)}};
  }

  // One FMA usually both scales a score and subtracts the peak. A remote peak is subtracted first instead.
  template <int kCount>
  HW_DEVICE void place_origins(Fragment (&scores)[kCount], float log2_scale) {
    PerRow first;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float peak = peak_.x[row] == -INFINITY ? 0.0F : peak_.x[row];
      const bool remote = fabsf(peak * log2_scale) > kRemote;
      first.x[row] = remote ? peak : 0.0F;
      origin_.x[row] = remote ? 0.0F : peak * log2_scale;
      remote_ |= remote;
    }
    if (!__any_sync(kAllLanes, remote_)) return;
#pragma unroll
    for (Fragment& s : scores) s = generate([&](int i) { return s[i] - first[i]; });
  }

  PerRow peak_{{-INFINITY, -INFINITY}};
  PerRow origin_;
  PerRow sum_;  // of the lane's own columns
  bool remote_ = false;
};

// Zeroes the dropped weights. The rows are the 16 queries from `query` on; `key` is the first column.
template <int kCount>
HW_DEVICE void drop(Fragment (&weights)[kCount], const DropoutParams& dropout, const DropoutBits& bits,
                    int query, int key) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const Left random = draw_fragment(bits, query, key + n * kFragmentSize);
    weights[n] = generate([&](int i) { return is_kept(random, i, dropout) ? weights[n][i] : 0.0F; });
  }
}

}  // namespace headwater::attention::cuda
