// From a warp's products q . k to its scores: the scale, softcap, ALiBi and the mask.
//
// The products are 16 rows of fragments side by side. Rows are queries and columns keys, or the other way
// round: a Band describes either.
#pragma once

#include <cmath>

#include "cuda/activations.cuh"
#include "cuda/fragment.cuh"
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

// Sets what the band hides to -inf. `first` is the column of the first fragment.
template <int kCount>
HW_DEVICE void apply_mask(Fragment (&scores)[kCount], const Band& band, int first) {
  static_assert(kCount <= 8);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const unsigned seen = columns_before(min(band.diagonal[row] + band.reach.right + 1, band.end) - first) &
                          ~columns_before(max(band.diagonal[row] - band.reach.left, 0) - first);
#pragma unroll
    for (int column = 0; column < 4 * kCount; ++column) {
      if ((seen >> column & 1) == 0) scores[column / 4][Fragment::element(row, column % 4)] = -INFINITY;
    }
  }
}

// What turns a product into a score.
struct Scoring {
  float scale = 1.0F;
  float softcap = 0.0F;
  float inner_scale = 0.0F;  // scale / softcap
  bool alibi = false;
  // Scores are a positive multiple of the products, so the scale can wait for the exponential.
  bool plain = true;

  Scoring() = default;

  explicit Scoring(const Problem& problem)
      : scale(problem.scale),
        softcap(problem.softcap),
        inner_scale(softcap > 0.0F ? scale / softcap : 0.0F),
        alibi(problem.alibi_slopes),
        plain(std::isnormal(scale) && scale > 0.0F && softcap == 0.0F && !alibi) {}

  // What finish() leaves is the score divided by this.
  HW_DEVICE float pending_scale() const { return plain ? scale : 1.0F; }

  HW_DEVICE float squash(float product) const {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(product * inner_scale));
    return result;
  }

  template <int kCount>
  HW_DEVICE void finish(Fragment (&scores)[kCount], const Band& band, const PerRow& slopes, int first) const {
    if (plain) return;
    if (softcap > 0.0F) {
#pragma unroll
      for (Fragment& s : scores) s = generate([&](int i) { return __fmul_rn(softcap, squash(s[i])); });
    } else {
#pragma unroll
      for (Fragment& s : scores) s = generate([&](int i) { return __fmul_rn(scale, s[i]); });
    }
    if (alibi) add_alibi(scores, band, slopes, first);
  }

  template <int kCount>
  static HW_DEVICE void add_alibi(Fragment (&scores)[kCount], const Band& band, const PerRow& slopes,
                                  int first) {
    const int own = first + Fragment::column(0);
    const PerRow ahead{
        {static_cast<float>(band.diagonal[0] - own), static_cast<float>(band.diagonal[1] - own)}};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      scores[n] = generate([&](int i) {
        const auto column = static_cast<float>(n * kFragmentSize + i / 4 * 8 + i % 2);
        return fmaf(-slopes[i], fabsf(ahead[i] - column), scores[n][i]);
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
