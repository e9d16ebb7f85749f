// From a warp's products q . k to its scores: the scale, softcap, ALiBi and the mask.
//
// The products are 16 rows of fragments side by side. Rows are queries and columns keys, or the other way
// round: a Band describes either.
#pragma once

#include <cmath>

#include "cuda/activations.cuh"
#include "cuda/fragment.cuh"
#include "ops/attention/cuda/plain.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

// The diagonal band of columns that a lane's two rows see.
struct Band {
  int diagonal[2];  // the column on which each row lies
  Mask reach;       // from there
  int end;          // of the columns

  static HW_DEVICE Band of_queries(const Extent& extent, int first, int second) {
    return {{first + extent.shift(), second + extent.shift()}, extent.mask, extent.key_count()};
  }

  // A key past the sequence's end lies before every column, and so is seen by none.
  static HW_DEVICE Band of_keys(const Extent& extent, int first, int second) {
    const auto diagonal = [&](int key) {
      return key < extent.key_count() ? key - extent.shift() : -2 * kMaxTokens;
    };
    return {{diagonal(first), diagonal(second)}, {extent.mask.right, extent.mask.left}, extent.query_count()};
  }
};

// Bit b stands for the lane's column number b of up to 32. Those before `column` are set.
HW_DEVICE unsigned columns_before(int column) {
  const int own = max(column - 2 * (lane_id() % 4), 0);
  return __funnelshift_lc(~0U, 0U, own / 8 * 2 + min(own % 8, 2));
}

// Which of its columns from `first` on each of a lane's rows sees.
struct Visible {
  unsigned columns[2] = {};

  Visible() = default;

  HW_DEVICE Visible(const Band& band, int first) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      columns[row] = columns_before(min(band.diagonal[row] + band.reach.right + 1, band.end) - first) &
                     ~columns_before(max(band.diagonal[row] - band.reach.left, 0) - first);
    }
  }

  // Sets the rest to -inf.
  template <int kCount>
  HW_DEVICE void select(Fragment (&scores)[kCount]) const {
    static_assert(kCount <= 8);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < 4 * kCount; ++column) {
        if ((columns[row] >> column & 1) == 0)
          scores[column / 4][Fragment::element(row, column % 4)] = -INFINITY;
      }
    }
  }
};

template <int kCount>
HW_DEVICE void apply_mask(Fragment (&scores)[kCount], const Band& band, int first) {
  Visible(band, first).select(scores);
}

// What turns a product into a score. The last factor, the scale or the softcap, is left for the exponential
// to apply, if it suits.
struct Scoring {
  float scale = 1.0F;
  float softcap = 0.0F;
  float inner_scale = 0.0F;  // scale / softcap
  float factor = 1.0F;       // the last one, if it is applied at once
  float unit = 1.0F;         // the last one, if it is left: finish() gives scores in this unit
  float per_unit = 1.0F;
  bool alibi = false;
  bool plain = true;  // finish() has nothing to do

  Scoring() = default;

  explicit Scoring(const Problem& problem)
      : scale(problem.scale),
        softcap(problem.softcap),
        alibi(problem.alibi_slopes),
        plain(has_plain_scores(problem)) {
    if (softcap > 0.0F) inner_scale = scale / softcap;
    const float last = softcap > 0.0F ? softcap : scale;
    (suits_exponential(last) ? unit : factor) = last;
    per_unit = 1.0F / unit;
  }

  template <bool kPrecise = false, int kCount>
  HW_DEVICE void finish(Fragment (&scores)[kCount], const Band& band, const PerRow& slopes, int first) const {
    squash<kPrecise>(scores);
    shift(scores, band, slopes, first);
  }

  // The first half of finish(). The hardware's tanh has 11 good bits, so fp32 calls ask for a precise one.
  template <bool kPrecise, int kCount>
  HW_DEVICE void squash(Fragment (&scores)[kCount]) const {
    if (softcap == 0.0F) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      scores[n] = generate([&](int i) {
        const float x = scores[n][i] * inner_scale;
        return kPrecise ? tanhf(x) : tanh_fast(x);
      });
    }
  }

  // The second half.
  template <int kCount>
  HW_DEVICE void shift(Fragment (&scores)[kCount], const Band& band, const PerRow& slopes, int first) const {
    if (__builtin_expect(factor != 1.0F, 0)) {
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        scores[n] = generate([&](int i) { return __fmul_rn(factor, scores[n][i]); });
    }
    if (!alibi) return;
    const int own = first + Fragment::column(0);
    const PerRow ahead{
        {static_cast<float>(band.diagonal[0] - own), static_cast<float>(band.diagonal[1] - own)}};
    const PerRow fall{{-slopes.x[0] * per_unit, -slopes.x[1] * per_unit}};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      scores[n] = generate([&](int i) {
        const int column = n * kFragmentSize + i / 4 * 8 + i % 2;
        return fmaf(fall[i], fabsf(ahead[i] - static_cast<float>(column)), scores[n][i]);
      });
    }
  }
};

HW_DEVICE float load_slope(const Problem& problem, std::int64_t sequence, int head) {
  const View& slopes = problem.alibi_slopes;
  return slopes ? load_float(slopes, slopes.offset(sequence, head, 0)) : 0.0F;
}

// The random bits of the fragment at these multiples of 16, laid out as an operand with queries for rows.
HW_DEVICE Left draw_fragment(const DropoutBits& bits, int query, int key) {
  const auto words = bits.draw(query, key, lane_id());
  return {{{words[0], words[1], words[2], words[3]}}};
}

HW_DEVICE bool is_kept(const Left& bits, int element, const DropoutParams& dropout) {
  return bits.x[element / 2] << (element % 2 == 0 ? 16 : 0) >= dropout.threshold << 16;
}

}  // namespace headwater::attention::cuda
