// The gradients that flow between two tokens of one chunk, for 16 key channels with a decay each.
//
// A pair i > j adds the same amount to the log decay's gradient at i as it takes away at j, and a reverse sum
// over the tokens relies on the two cancelling. So both come from the same rounded operands.
#pragma once

#include "ops/delta/cuda/chunked/gradients/scores.cuh"
#include "ops/delta/cuda/chunked/gradients/timeline.cuh"

namespace headwater::delta::cuda::chunked {

template <int kWriters>
struct ChunkGradients {
  static constexpr bool kLag = kWriters == 2;  // DPLR's a reads the state before its own token's decay

  Roles<Fragment, kWriters> d;
  // q dq + a da - b db, whose reverse sum is the log decay's gradient. With a lag, a's share is booked a
  // token earlier, and the first token's waits in the last lane of `before`.
  Fragment balance;
  PerRow before;

  // Each takes a product in which the role stood as `operand`, its value times `factor`.
  template <typename Operand>
  HW_DEVICE void add_q(const Fragment& product, const Operand& operand, const Fragment& factor) {
    add(d.q, balance, 1.0F, product, operand, factor);
  }

  template <typename Operand>
  HW_DEVICE void add_a(const Fragment& product, const Operand& operand, const Fragment& factor) {
    if (!kLag) return add(d.a, balance, 1.0F, product, operand, factor);
    Fragment shares;
    add(d.a, shares, 1.0F, product, operand, factor);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int slot = 0; slot < 3; ++slot)
        balance[Fragment::element(r, slot)] += shares[Fragment::element(r, slot + 1)];
      const float next = __shfl_sync(kAllLanes, shares[Fragment::element(r, 0)], lane_id() + 1, 4);
      balance[Fragment::element(r, 3)] += lane_id() % 4 == 3 ? 0.0F : next;
      before.x[r] += next;
    }
  }

  template <typename Operand>
  HW_DEVICE void add_b(int w, const Fragment& product, const Operand& operand, const Fragment& factor) {
    add(d.b[w], balance, -1.0F, product, operand, factor);
  }

  // The gradient of each token's log decay. `later` is what all later tokens add to it.
  HW_DEVICE Fragment sum_balance(PerRow& later) const {
    Fragment sums = balance;
    later = running_sum<true>(sums, later);
    if constexpr (kLag) {
#pragma unroll
      for (int r = 0; r < 2; ++r) later.x[r] += __shfl_sync(kAllLanes, before.x[r], 3, 4);
    }
    return sums;
  }

 private:
  template <typename Operand>
  static HW_DEVICE void add(Fragment& gradient, Fragment& account, float sign, const Fragment& product,
                            const Operand& operand, const Fragment& factor) {
    const Fragment rounded = widen(operand);
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      gradient[i] += factor[i] * product[i];
      account[i] += sign * rounded[i] * product[i];
    }
  }
};

// Keeps the pairs that meet at one level of the tree.
class LevelMask {
 public:
  HW_DEVICE explicit LevelMask(int half) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; i += 2) {
      mask_.x[i / 2] = (meet_at_level(row_token_of(i), token_of(i), half) ? 0xffffU : 0U) |
                       (meet_at_level(row_token_of(i), token_of(i + 1), half) ? 0xffff0000U : 0U);
    }
  }

  HW_DEVICE Right operator()(Right scores) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) scores.x[i] &= as_right(mask_).x[i];
    return scores;
  }

  HW_DEVICE Split<Right> operator()(const Split<Right>& scores) const {
    return {(*this)(scores.high), (*this)(scores.low)};
  }

 private:
  Left mask_;
};

// G at each token's anchor.
HW_DEVICE Fragment tree_anchors(const Fragment& g, int half) {
  const int owner = tree_anchor(token_of(0), half) / 4;  // for the levels that reach beyond the lane
  const PerRow distant{{__shfl_sync(kAllLanes, g[Fragment::element(0, 3)], owner, 4),
                        __shfl_sync(kAllLanes, g[Fragment::element(1, 3)], owner, 4)}};
  return generate([&](int i) {
    const auto local = [&](int h) {
      return g[Fragment::element(Fragment::row_slot(i), tree_anchor(Fragment::column_slot(i), h))];
    };
    return half == 1 ? local(1) : half == 2 ? local(2) : distant[i];
  });
}

// g_of_a is G where a reads.
template <typename Precision, int kWriters, typename Keys>
HW_DEVICE void add_steep_pairs(ChunkGradients<kWriters>& sums, const Keys& x, const Fragment& g,
                               const Fragment& g_of_a, const ScoreTiles<Precision>* scores) {
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    const Fragment anchor = tree_anchors(g, half);
    // Each token's decay from its anchor, or up to it.
    const auto factors = [&](const Fragment& own) {
      return generate([&](int i) {
        return exp2_fast((token_of(i) & half) != 0 ? own[i] - anchor[i] : anchor[i] - own[i]);
      });
    };
    const Fragment factor = factors(g);
    const LevelMask mask(half);
    typename Precision::template Of<Left> b[kWriters];
    Fragment to_q, to_a;
#pragma unroll
    for (int w = 0; w < kWriters; ++w) {
      b[w] = Precision::round(x.b(w) * factor);
      push_to_readers(to_q, to_a, b[w], scores[w], mask);
    }
    __syncwarp();  // keeps what follows from taking registers early
    const Fragment factor_of_a = factors(g_of_a);
    const auto a = Precision::round(x.a() * factor_of_a);
    sums.add_a(to_a, a, factor_of_a);
    const auto q = Precision::round(x.q() * factor);
    sums.add_q(to_q, q, factor);
#pragma unroll
    for (int w = 0; w < kWriters; ++w) {
      Fragment to_b;
      push_to_writer(to_b, q, a, scores[w], mask);
      sums.add_b(w, to_b, b[w], factor);
    }
  }
}

}  // namespace headwater::delta::cuda::chunked
