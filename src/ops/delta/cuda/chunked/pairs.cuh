// The gradients that flow between two tokens of one chunk, for 16 key channels.
//
// A pair i > j adds the same amount to the log decay's gradient at i as it takes away at j, and a reverse sum
// over the tokens relies on the two cancelling. So both come from the same rounded operands.
#pragma once

#include "ops/delta/cuda/chunked/block.cuh"

namespace headwater::delta::cuda::chunked {

// The three roles of a token: q reads the state for the output, a = -k reads it for the error, b = beta k
// writes.
template <typename X>
struct Roles {
  X q, a, b;
};

struct ChunkGradients {
  Roles<Fragment> d;
  Fragment balance;  // q dq + a da - b db, whose reverse sum is the log decay's gradient

  // From products in which each role stood as `operand`, its value times `factor`.
  template <typename Operand>
  HW_DEVICE void add(const Roles<Fragment>& product, const Roles<Operand>& operand,
                     const Fragment& read_factor, const Fragment& write_factor) {
    const Roles<Fragment> rounded{widen(operand.q), widen(operand.a), widen(operand.b)};
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      d.q[i] += read_factor[i] * product.q[i];
      d.a[i] += read_factor[i] * product.a[i];
      d.b[i] += write_factor[i] * product.b[i];
      balance[i] += rounded.q[i] * product.q[i];
      balance[i] += rounded.a[i] * product.a[i];
      balance[i] -= rounded.b[i] * product.b[i];
    }
  }
};

template <typename Precision>
using Operands = Roles<typename Precision::template Of<Left>>;

struct Unmasked {
  template <typename Operand>
  HW_DEVICE Operand operator()(const Operand& scores) const {
    return scores;
  }
};

// Keeps the pairs that meet at one level of the tree.
class LevelMask {
 public:
  HW_DEVICE explicit LevelMask(int half) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; i += 2) {
      const int row = TokenOrder{}(Fragment::row(i));
      mask_.x[i / 2] = (meet_at_level(row, token_of(i), half) ? 0xffffU : 0U) |
                       (meet_at_level(row, token_of(i + 1), half) ? 0xffff0000U : 0U);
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

// From the tokens that write to those that read, and back.
template <typename Operand, typename Precision, typename Mask = Unmasked>
HW_DEVICE void push_to_readers(Fragment& q, Fragment& a, const Operand& b,
                               const ScoreTiles<Precision>& scores, Mask mask = {}) {
  multiply(q, b, mask(load<Right>(scores.q)));
  multiply(a, b, mask(load<Right>(scores.a)));
}

template <typename Precision, typename Mask = Unmasked>
HW_DEVICE void push_to_writers(Fragment& b, const Operands<Precision>& readers,
                               const ScoreTiles<Precision>& scores, Mask mask = {}) {
  multiply(b, readers.q, mask(load_transposed<Right>(scores.q)));
  multiply(b, readers.a, mask(load_transposed<Right>(scores.a)));
}

// Each token's decay from its anchor, or up to it.
HW_DEVICE Fragment tree_factors(const Fragment& g, int half) {
  const int owner = tree_anchor(token_of(0), half) / 4;  // for the levels that reach beyond the lane
  const PerRow distant{{__shfl_sync(kAllLanes, g[Fragment::element(0, 3)], owner, 4),
                        __shfl_sync(kAllLanes, g[Fragment::element(1, 3)], owner, 4)}};
  return generate([&](int i) {
    const auto local = [&](int h) {
      return g[Fragment::element(Fragment::row_slot(i), tree_anchor(Fragment::column_slot(i), h))];
    };
    const float anchor = half == 1 ? local(1) : half == 2 ? local(2) : distant[i];
    return exp2_fast((token_of(i) & half) != 0 ? g[i] - anchor : anchor - g[i]);
  });
}

template <typename Precision>
HW_DEVICE void add_steep_pairs(ChunkGradients& sums, const Roles<Fragment>& x, const Fragment& g,
                               const ScoreTiles<Precision>& scores) {
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    const Fragment factor = tree_factors(g, half);
    const Operands<Precision> operand{Precision::round(x.q * factor), Precision::round(x.a * factor),
                                      Precision::round(x.b * factor)};
    const LevelMask mask(half);
    Roles<Fragment> product;
    push_to_readers(product.q, product.a, operand.b, scores, mask);
    push_to_writers(product.b, operand, scores, mask);
    sums.add(product, operand, factor, factor);
  }
}

// The readers' operands are those that face earlier chunks, so their share joins the products `outer` from
// there.
template <typename Precision>
HW_DEVICE void add_mild_pairs(ChunkGradients& sums, Roles<Fragment>& outer,
                              const Operands<Precision>& operand, const Fragment& b, const Fragment& g,
                              const ScoreTiles<Precision>& scores) {
  const Fragment undo = generate([&](int i) { return exp2_fast(-g[i]); });
  const auto b_undone = Precision::round(b * undo);
  Fragment product;
  push_to_readers(outer.q, outer.a, b_undone, scores);
  push_to_writers(product, operand, scores);
  const Fragment rounded = widen(b_undone);
#pragma unroll
  for (int i = 0; i < Fragment::kElements; ++i) {
    sums.d.b[i] += undo[i] * product[i];
    sums.balance[i] -= rounded[i] * product[i];
  }
}

}  // namespace headwater::delta::cuda::chunked
