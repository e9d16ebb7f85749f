// Eight neighbouring 16-bit elements of a window, in one thread's registers.
#pragma once

#include "cuda/transfer.cuh"

namespace headwater::cuda {

template <typename T>
struct alignas(16) Piece {
  static constexpr int kSize = 8;
  std::uint32_t pairs[kSize / 2] = {};

  template <typename F>
  static HW_DEVICE Piece generate(F f) {
    return {{pack<T>(f(0), f(1)), pack<T>(f(2), f(3)), pack<T>(f(4), f(5)), pack<T>(f(6), f(7))}};
  }

  HW_DEVICE float operator[](int i) const {
    return i % 2 == 0 ? unpack<T>(pairs[i / 2]).x : unpack<T>(pairs[i / 2]).y;
  }

  // From the window's first row and column.
  static HW_DEVICE Piece read(const Window<std::uint16_t>& from) {
    Piece piece;
    if (from.rows <= 0 || from.columns <= 0) return piece;
    if (from.vectors) return *reinterpret_cast<const Piece*>(from.data);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < from.columns)
        piece.pairs[i / 2] |= std::uint32_t{from.data[i * from.column_stride]} << i % 2 * 16;
    }
    return piece;
  }

  HW_DEVICE void write(const Window<std::uint16_t>& to) const {
    if (to.rows <= 0 || to.columns <= 0) return;
    if (to.vectors) {
      *reinterpret_cast<Piece*>(to.data) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < to.columns)
        to.data[i * to.column_stride] = static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16);
    }
  }
};

}  // namespace headwater::cuda
