// The backward pass through the softmax, a fragment at a time. With dp = d_o . v and
// delta = d_o . o - d_lse:
//
//   p  = exp(score - lse)
//   ds = p (gain * kept * dp - delta) (1 - tanh^2)
//
// Then dv = gain * (kept * p)^T d_o, dq = scale * ds k and dk = scale * ds^T q. Each function replaces the
// products by kept * p, and dp by ds. `lse` and `delta` are PerRow if the rows are queries, or else
// PerColumn.
#pragma once

#include "ops/attention/cuda/scores.cuh"

namespace headwater::attention::cuda {

// What the functions below want in place of an lse of -inf, so that an empty row's weights are 0.
HW_DEVICE float usable_lse(float lse) { return lse == -INFINITY ? INFINITY : lse; }

// For plain scoring without dropout, of products that are already masked. It takes lse * log2(e), whose
// rounding shows unless |lse| is at most kNearLse.
inline constexpr float kNearLse = 128.0F;

template <typename PerQuery>
HW_DEVICE void differentiate_plainly(Fragment& products, Fragment& dp, float log2_scale,
                                     const PerQuery& log2_lse, const PerQuery& delta) {
  products = generate([&](int i) { return exp2_fast(fmaf(products[i], log2_scale, -log2_lse[i])); });
  dp = generate([&](int i) { return products[i] * (dp[i] - delta[i]); });
}

// Where a fragment lies, and what acts on it.
struct ScoreSite {
  Band band;
  PerRow slopes;
  int column;
  Left random;  // in the fragment's own layout; read only with dropout
};

// For every call. It rounds the scores as the forward pass does, so that even a huge one cancels its lse.
template <typename PerQuery>
HW_DEVICE void differentiate(Fragment& products, Fragment& dp, const Scoring& scoring,
                             const DropoutParams& dropout, const ScoreSite& site, const PerQuery& lse,
                             const PerQuery& delta) {
  Fragment scores[1];
  Fragment slope = generate([](int) { return 1.0F; });
  if (scoring.softcap > 0.0F) {
    const Fragment t = generate([&](int i) { return scoring.squash(products[i]); });
    scores[0] = generate([&](int i) { return __fmul_rn(scoring.softcap, t[i]); });
    slope = generate([&](int i) { return fmaf(-t[i], t[i], 1.0F); });
  } else {
    scores[0] = generate([&](int i) { return __fmul_rn(scoring.scale, products[i]); });
  }
  if (scoring.alibi) Scoring::add_alibi(scores, site.band, site.slopes, site.column);
  apply_mask(scores, site.band, site.column);
  const Fragment p = generate([&](int i) { return exp2_fast((scores[0][i] - lse[i]) * kLog2E); });

  products = p;
  if (dropout) {
    products = generate([&](int i) { return is_kept(site.random, i, dropout) ? p[i] : 0.0F; });
    dp = generate([&](int i) { return is_kept(site.random, i, dropout) ? dropout.gain * dp[i] : 0.0F; });
  }
  dp = generate([&](int i) { return p[i] * slope[i] * (dp[i] - delta[i]); });
}

}  // namespace headwater::attention::cuda
