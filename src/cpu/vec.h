// One register of floats. The compiler supplies arithmetic, comparisons and `mask ? a : b`, lane by lane.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/matrix.h"

// For loops over arrays of Vec, which live in registers only if every index is a constant.
#define HW_UNROLL _Pragma("GCC unroll 16")

namespace headwater::cpu::HW_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

HW_INLINE Bits to_bits(Vec x) { return __builtin_bit_cast(Bits, x); }
HW_INLINE Vec from_bits(Bits x) { return __builtin_bit_cast(Vec, x); }

HW_INLINE Vec splat(float x) { return x - Vec{}; }

HW_INLINE Vec load(const float* from) {
  Vec x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

// Through a float type and not memcpy, after which the compiler would read every pointer and stride again.
HW_INLINE void store(float* to, Vec x) {
  struct __attribute__((packed)) Unaligned {
    Vec value;
  };
  reinterpret_cast<Unaligned*>(to)->value = x;
}

// a * b + c. Spelled out, because compilers decline to fuse chains of these when they tune for some
// processors.
HW_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

HW_INLINE Vec fma(float a, Vec b, Vec c) { return fma(splat(a), b, c); }

// These pass on a NaN in x.
HW_INLINE Vec at_least(Vec x, float bound) { return x < bound ? splat(bound) : x; }
HW_INLINE Vec at_most(Vec x, float bound) { return x > bound ? splat(bound) : x; }
HW_INLINE Vec abs(Vec x) { return from_bits(to_bits(x) & 0x7fffffffU); }

// Every second lane of a and then of b, from lane kFirst.
template <int kFirst, int... kLane>
HW_INLINE Vec alternate(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * kLane + kFirst)...});
#endif
}

HW_INLINE Vec evens(Vec a, Vec b) { return alternate<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
HW_INLINE Vec odds(Vec a, Vec b) { return alternate<1>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// to[i] = the sum of the lanes of x[i], for a power-of-two count. The vectors share their shuffles, so this
// is much cheaper than summing each alone. kWidth is the number of lanes that each sum still occupies.
template <int kCount, int kWidth = kLanes>
HW_INLINE void store_sums(float* to, const Vec* x) {
  constexpr int kVectors = ceil_div(kCount * kWidth, kLanes);
  if constexpr (kWidth == 1) {
    __builtin_memcpy(to, x, kCount * sizeof(float));
  } else {
    Vec halved[ceil_div(kVectors, 2)];
    HW_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      const Vec next = x[(i + 1) % kVectors];
      halved[i / 2] = evens(x[i], next) + odds(x[i], next);
    }
    store_sums<kCount, kWidth / 2>(to, halved);
  }
}

HW_INLINE float sum(Vec x) {
  float total = 0.0F;
  store_sums<1>(&total, &x);
  return total;
}

HW_INLINE void transpose(Vec (&rows)[kLanes]) {
  HW_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec next[kLanes];
    HW_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      next[i / 2] = evens(rows[i], rows[i + 1]);
      next[(i + kLanes) / 2] = odds(rows[i], rows[i + 1]);
    }
    HW_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace headwater::cpu::HW_ISA
