// Operands as the sum of two bf16 matrices: 16 bits of precision, with all of fp32's range, for three
// products.
#pragma once

#include "cuda/tile.cuh"

namespace headwater::cuda {

template <typename X>
struct Split {
  X high, low;
};

template <typename X>
HW_DEVICE X& high_part(X& x) {
  return x;
}

template <typename X>
HW_DEVICE X& high_part(Split<X>& x) {
  return x.high;
}

// What `high` leaves out of a.
HW_DEVICE Left remainder(const Fragment& a, const Left& high) {
  const Fragment rounded = widen(high);
  return narrow(generate([&](int i) { return a[i] - rounded[i]; }));
}

HW_DEVICE Fragment widen(const Split<Left>& a) {
  const Fragment high = widen(a.high), low = widen(a.low);
  return generate([&](int i) { return high[i] + low[i]; });
}

HW_DEVICE void multiply(Fragment& d, const Left& a, const Split<Right>& b) {
  multiply(d, a, b.low);
  multiply(d, a, b.high);
}

HW_DEVICE void multiply(Fragment& d, const Split<Left>& a, const Right& b) {
  multiply(d, a.low, b);
  multiply(d, a.high, b);
}

HW_DEVICE void multiply(Fragment& d, const Split<Left>& a, const Split<Right>& b) {
  multiply(d, a.low, b.high);
  multiply(d, a.high, b);
}

template <typename Operand, typename AnyTile>
HW_DEVICE Split<Operand> load(const Split<AnyTile>& tile, int row = 0, int column = 0) {
  return {load<Operand>(tile.high, row, column), load<Operand>(tile.low, row, column)};
}

template <typename Operand, typename AnyTile>
HW_DEVICE Split<Operand> load_transposed(const Split<AnyTile>& tile, int row = 0, int column = 0) {
  return {load_transposed<Operand>(tile.high, row, column), load_transposed<Operand>(tile.low, row, column)};
}

template <typename AnyTile>
HW_DEVICE void store(const Split<Left>& a, Split<AnyTile>& tile, int row = 0) {
  store(a.high, tile.high, row);
  store(a.low, tile.low, row);
}

// The two precisions, for code that is written once for both.
struct Coarse {
  static constexpr bool kSplit = false;
  template <typename X>
  using Of = X;

  static HW_DEVICE Left round(const Fragment& a) { return narrow(a); }

  // What this precision uses of a tile that has room for both.
  template <typename X>
  static HW_DEVICE const X& part(const Split<X>& x) {
    return x.high;
  }
};

struct Fine {
  static constexpr bool kSplit = true;
  template <typename X>
  using Of = Split<X>;

  static HW_DEVICE Split<Left> round(const Fragment& a) { return {narrow(a), remainder(a, narrow(a))}; }

  template <typename X>
  static HW_DEVICE const Split<X>& part(const Split<X>& x) {
    return x;
  }
};

}  // namespace headwater::cuda
