// The online softmax of a warp's 16 rows, a block of columns at a time.
//
// Weights are exp(score - peak). A row's peak follows its maximum only once that is 2^15 times higher, so the
// output is seldom rescaled; the idea is from FlashAttention-4. Without try_absorb(), no row's bits depend on
// another row.
#pragma once

#include <bit>
#include <limits>
#include <type_traits>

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
  // Turns scores / scale into weights, and reports the lane's sum after each fragment. If it returns true,
  // which the whole warp does together, the output so far must be multiplied by `rescale`. `first` only
  // saves a test whose answer is known.
  template <int kCount, typename Progress>
  HW_DEVICE bool absorb(Fragment (&scores)[kCount], float scale, PerRow& rescale, Progress progress,
                        bool first) {
    const float log2_scale = scale * kLog2E;
    const bool moved = first || might_move(scores);
    if (__builtin_expect(moved, 0)) move_peaks(scores, log2_scale, rescale);
    sum_ = exponentiate(scores, log2_scale, scores, sum_, progress);
    return moved;
  }

  // The same for an output that no product is busy with. It is rescaled at once, which saves a branch.
  template <int kOutputs, int kCount>
  HW_DEVICE void absorb_beside(Fragment (&output)[kOutputs], Fragment (&scores)[kCount], float scale,
                               bool first = false) {
    const float log2_scale = scale * kLog2E;
    if (__builtin_expect(first || might_move(scores), 0)) {
      PerRow rescale;
      move_peaks(scores, log2_scale, rescale);
#pragma unroll
      for (Fragment& part : output) part = part * rescale;
    }
    sum_ = exponentiate(scores, log2_scale, scores, sum_, NoProgress{});
  }

  // Makes the same weights without looking for a maximum, since their sum shows afterwards whether a peak
  // might have had to move. If so the whole warp returns false, and must call absorb_rising().
  template <int kCount, typename Progress>
  HW_DEVICE bool try_absorb(const Fragment (&scores)[kCount], float scale, Fragment (&weights)[kCount],
                            Progress progress) {
    const PerRow added = exponentiate(scores, scale * kLog2E, weights, {{-0.0F, -0.0F}}, progress);
    const bool safe = (added.x[0] + added.x[1] < kSafeSum) & (min(alarm_[0], alarm_[1]) != kNoOrigin);
    const bool held = __all_sync(kAllLanes, safe);
    sum_ = {{sum_.x[0] + (held ? added.x[0] : 0.0F), sum_.x[1] + (held ? added.x[1] : 0.0F)}};
    return held;
  }

  // Returns what the output so far must be multiplied by.
  template <int kCount>
  HW_DEVICE PerRow absorb_rising(Fragment (&scores)[kCount], float scale) {
    PerRow rescale;
    move_peaks(scores, scale * kLog2E, rescale);
    sum_ = exponentiate(scores, scale * kLog2E, scores, sum_, NoProgress{});
    return rescale;
  }

  // Of the lane's weights in both rows.
  HW_DEVICE float own_sum() const { return sum_.x[0] + sum_.x[1]; }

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
  struct NoProgress {
    HW_DEVICE void operator()(int /*fragment*/, float /*sum*/) const {}
  };

  static constexpr float kHeadroom = 15.0F;  // what fp16 weights allow
  static constexpr float kSafeSum = 0x1p14F;
  // Beyond this, rounding peak * log2_scale would show in the weights.
  static constexpr float kRemote = 256.0F;
  // Alarms that every score sets off. The first is of a row whose peak is remote or still unknown.
  static constexpr int kNoOrigin = std::numeric_limits<int>::min();
  static constexpr int kAlways = kNoOrigin + 1;

  // Returns `sums` with the lane's own weights added. Adding to -0 takes no instruction.
  template <int kCount, typename Progress>
  HW_DEVICE PerRow exponentiate(const Fragment (&scores)[kCount], float log2_scale,
                                Fragment (&weights)[kCount], PerRow sums, Progress progress) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      weights[n] = generate([&](int i) { return exp2_fast(fmaf(scores[n][i], log2_scale, -origin_[i])); });
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) sums.x[Fragment::row_slot(i)] += weights[n][i];
      progress(n, sums.x[0] + sums.x[1]);
    }
    return sums;
  }

  // The highest of the lane's own scores in a row and `floor`, compared as type E.
  template <typename E, int kCount, typename Max>
  static HW_DEVICE E highest(const Fragment (&scores)[kCount], int row, E floor, Max max_of_three) {
    const auto at = [&](int n, int column) {
      return std::bit_cast<E>(scores[n][Fragment::element(row, column)]);
    };
    E first = at(0, 0);
    E second = at(0, 1);
#pragma unroll
    for (int n = 1; n < kCount; ++n) {
      first = max_of_three(first, at(n, 0), at(n, 2));
      second = max_of_three(second, at(n, 1), at(n, 3));
    }
    return max_of_three(max_of_three(first, second, at(0, 2)), at(0, 3), floor);
  }

  // Floats compare with a positive one as integers do, and Hopper takes the maximum of three integers at
  // once. The floor is for -0, which as an integer is below kAlways.
  template <int kCount>
  HW_DEVICE bool may_outgrow(const Fragment (&scores)[kCount], int row) const {
    return highest<int>(scores, row, kAlways, [](int a, int b, int c) { return __vimax3_s32(a, b, c); }) >=
           alarm_[row];
  }

  template <int kCount>
  HW_DEVICE bool might_move(const Fragment (&scores)[kCount]) const {
    return __any_sync(kAllLanes, may_outgrow(scores, 0) | may_outgrow(scores, 1));
  }

  // One FMA usually both scales a score and subtracts the peak. A remote peak is subtracted here instead.
  template <int kCount>
  HW_DEVICE void move_peaks(Fragment (&scores)[kCount], float log2_scale, PerRow& rescale) {
    const float headroom = kHeadroom * reciprocal(log2_scale);
    PerRow remote_peak;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = max_lanes<4>(highest<float>(
          scores, row, -INFINITY, [](float a, float b, float c) { return fmaxf(fmaxf(a, b), c); }));
      const bool rises = top > peak_.x[row] + headroom;
      rescale.x[row] = rises ? exp2_fast((peak_.x[row] - top) * log2_scale) : 1.0F;
      if (rises) peak_.x[row] = top;
      sum_.x[row] *= rescale.x[row];

      const float peak = peak_.x[row] == -INFINITY ? 0.0F : peak_.x[row];
      const bool remote = fabsf(peak * log2_scale) > kRemote;
      remote_peak.x[row] = remote ? peak : 0.0F;
      origin_.x[row] = remote ? 0.0F : peak * log2_scale;
      const float ceiling = peak_.x[row] + headroom;
      alarm_[row] = ceiling > 0.0F ? __float_as_int(ceiling) : kAlways;
      if (remote || ceiling == -INFINITY) alarm_[row] = kNoOrigin;
    }
    if (__builtin_expect(!__any_sync(kAllLanes, remote_peak.x[0] != 0.0F || remote_peak.x[1] != 0.0F), 1))
      return;
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      scores[n] = generate([&](int i) { return scores[n][i] - remote_peak[i]; });
  }

  PerRow peak_{{-INFINITY, -INFINITY}};
  PerRow origin_;
  PerRow sum_;                             // of the lane's own columns
  int alarm_[2] = {kNoOrigin, kNoOrigin};  // the bits of the lowest score that calls for move_peaks()
};

// Zeroes the dropped weights, which may be rounded already. The rows are the 16 queries from `query` on;
// `key` is the first column.
template <typename Weights, int kCount>
HW_DEVICE void drop(Weights (&weights)[kCount], const DropoutParams& dropout, const DropoutBits& bits,
                    int query, int key) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const Left random = draw_fragment(bits, query, key + n * kFragmentSize);
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      if (is_kept(random, i, dropout)) continue;
      if constexpr (std::is_same_v<Weights, Left>) {
        weights[n].x[i / 2] &= i % 2 == 0 ? 0xffff0000U : 0x0000ffffU;
      } else {
        weights[n][i] = 0.0F;
      }
    }
  }
}

}  // namespace headwater::attention::cuda
