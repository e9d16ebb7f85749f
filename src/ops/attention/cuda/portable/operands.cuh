// The 16 x 16 operands of each dtype: how they are loaded, rounded and multiplied.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/split.cuh"
#include "cuda/tile.cuh"

namespace headwater::attention::cuda::portable {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

template <typename T>
inline constexpr bool kIsFp32 = std::is_same_v<T, float>;

// bf16 and fp16.
template <typename T>
struct Operands {
  using Element = std::uint16_t;
  using A = Left;
  using B = Right;

  template <typename Order, typename Panel>
  static HW_DEVICE Order read(const Panel& panel, int row, int column) {
    return load<Order>(panel, row, column);
  }

  template <typename Panel>
  static HW_DEVICE B read_transposed(const Panel& panel, int row, int column) {
    return load_transposed<Right>(panel, row, column);
  }

  static HW_DEVICE A round(const Fragment& a) { return narrow<T>(a); }

  template <bool kSwapped = false>
  static HW_DEVICE void add_product(Fragment& d, const A& a, const B& b) {
    multiply<T>(d, a, b);
  }
};

// An fp32 number is the sum of two TF32 ones, to 22 bits, so a product takes three. Each instruction sums
// over 8 columns: one half of an operand.
template <>
struct Operands<float> {
  using Element = float;
  struct A {
    Split<Matrices> halves[2];
  };
  using B = A;

  // ldmatrix hands out 32-bit elements just as a TF32 product wants them.
  template <typename Order, typename Panel>
  static HW_DEVICE A read(const Panel& panel, int row, int column) {
    return by_halves([&](int half) {
      return load_matrices(block_piece<Order, false>(panel, row, 2 * (column + 8 * half)));
    });
  }

  // This and round() sum over a half in the order 0 2 4 6 1 3 5 7, in which an accumulator is already a left
  // operand.
  template <typename Panel>
  static HW_DEVICE B read_transposed(const Panel& panel, int row, int column) {
    const unsigned lane = lane_id();
    return by_halves([&](int half) {
      const auto at = [&](int down, int right) {
        const uint4& piece =
            panel.piece(row + 8 * half + down, (column + right) / 4, lane % 4 * 2, lane / 16);
        return __float_as_uint(reinterpret_cast<const float*>(&piece)[lane / 4 % 4]);
      };
      return Matrices{{at(0, 0), at(1, 0), at(0, 8), at(1, 8)}};
    });
  }

  static HW_DEVICE A round(const Fragment& a) {
    return by_halves([&](int half) {
      const auto at = [&](int i) { return __float_as_uint(a[4 * half + i]); };
      return Matrices{{at(0), at(2), at(1), at(3)}};
    });
  }

  // Tensor cores truncate as they accumulate, which would bias a long sum, so they start from zero each time.
  // With kSwapped, b a^T has the same bits as a b^T without.
  template <bool kSwapped = false>
  static HW_DEVICE void add_product(Fragment& d, const A& a, const B& b) {
    Fragment term;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Split<Matrices>& x = a.halves[half];
      const Split<Matrices>& y = b.halves[half];
      add_tf32_product(term, kSwapped ? x.high : x.low, kSwapped ? y.low : y.high);
      add_tf32_product(term, kSwapped ? x.low : x.high, kSwapped ? y.high : y.low);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) add_tf32_product(term, a.halves[half].high, b.halves[half].high);
    d = generate([&](int i) { return d[i] + term[i]; });
  }

 private:
  static constexpr std::uint32_t kLastTf32Bit = 1U << 13;  // tensor cores ignore the ones below

  template <typename F>
  static HW_DEVICE A by_halves(F half) {
    return {{split(half(0)), split(half(1))}};
  }

  static HW_DEVICE Split<Matrices> split(const Matrices& whole) {
    Split<Matrices> parts;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      parts.high.x[i] = (whole.x[i] + kLastTf32Bit / 2) & ~(kLastTf32Bit - 1);
      parts.low.x[i] = __float_as_uint(__uint_as_float(whole.x[i]) - __uint_as_float(parts.high.x[i]));
    }
    return parts;
  }

  // d += a b^T for 16 x 8 matrices.
  static HW_DEVICE void add_tf32_product(Fragment& d, const Matrices& a, const Matrices& b) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(d[4 * n]), "+f"(d[4 * n + 1]), "+f"(d[4 * n + 2]), "+f"(d[4 * n + 3])
          : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[2 * n]), "r"(b.x[2 * n + 1]));
    }
  }
};

}  // namespace headwater::attention::cuda::portable
