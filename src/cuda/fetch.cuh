// Batches of elements from a view whose dtype is known only at run time.
//
// A conversion waits for its load, so a run of load_float calls pays the memory's latency once for each. Here
// loading and converting are two steps: fetch everything first, and the loads are all in flight together.
#pragma once

#include <array>
#include <cstdint>

#include "core/view.h"
#include "cuda/scalar.cuh"

namespace headwater::cuda {

// Four adjacent elements move in one access: 16 bytes of fp32, or 8 of a 16-bit type.
inline constexpr int kQuad = 4;

// Whether the view divides into aligned quads along an axis of this size.
inline bool has_quads(const View& view, int axis, int size) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (view.stride[axis] != 1 || size % kQuad != 0 || address % (kQuad * size_of(view.dtype)) != 0)
    return false;
  for (int other = 0; other < 4; ++other) {
    if (other != axis && view.stride[other] % kQuad != 0) return false;
  }
  return true;
}

// kCount items that lie `step` elements apart, each a single element or a quad.
template <int kCount, int kWidth = 1>
class Fetched {
  static_assert(kWidth == 1 || kWidth == kQuad);

 public:
  // Items from number `valid` on are zeros, and their memory is not touched.
  HW_DEVICE Fetched(const View& view, std::int64_t offset, std::int64_t step, int valid)
      : dtype_(view.dtype) {
    if (dtype_ == DType::kFloat32) {
      fetch<std::uint32_t>(view, offset, step, valid);
    } else {
      fetch<std::uint16_t>(view, offset, step, valid);
    }
  }

  // Element j of item i is at i * kWidth + j.
  HW_DEVICE std::array<float, kCount * kWidth> floats() const {
    if (dtype_ == DType::kBFloat16) return widen<bf16>();
    return dtype_ == DType::kFloat16 ? widen<fp16>() : widen<float>();
  }

 private:
  static HW_DEVICE std::array<std::uint32_t, kQuad> words(uint2 x) { return {x.x, x.y}; }
  static HW_DEVICE std::array<std::uint32_t, kQuad> words(uint4 x) { return {x.x, x.y, x.z, x.w}; }

  template <typename Bits>
  HW_DEVICE void fetch(const View& view, std::int64_t offset, std::int64_t step, int valid) {
    const Bits* item = static_cast<const Bits*>(view.data) + offset;
#pragma unroll
    for (int i = 0; i < kCount; ++i, item += step) {
      if (i >= valid) continue;
      if constexpr (kWidth == 1) {
        words_[i] = {*item};
      } else if constexpr (sizeof(Bits) == 2) {
        words_[i] = words(*reinterpret_cast<const uint2*>(item));
      } else {
        words_[i] = words(*reinterpret_cast<const uint4*>(item));
      }
    }
  }

  template <typename T>
  HW_DEVICE std::array<float, kCount * kWidth> widen() const {
    std::array<float, kCount * kWidth> values;
#pragma unroll
    for (int n = 0; n < kCount * kWidth; ++n) {
      const int i = n / kWidth;
      const int j = n % kWidth;
      if constexpr (sizeof(T) == 2) {
        const float2 pair = unpack<T>(words_[i][j / 2]);
        values[n] = j % 2 == 0 ? pair.x : pair.y;
      } else {
        values[n] = __uint_as_float(words_[i][j]);
      }
    }
    return values;
  }

  DType dtype_;
  std::array<std::uint32_t, kWidth> words_[kCount] = {};
};

// Stores one item: a single element or a quad.
template <int kWidth>
HW_DEVICE void store_item(const View& view, std::int64_t offset, const float (&x)[kWidth]) {
  if constexpr (kWidth == 1) {
    store_float(view, offset, x[0]);
  } else if (view.dtype == DType::kFloat32) {
    *reinterpret_cast<float4*>(static_cast<float*>(view.data) + offset) = {x[0], x[1], x[2], x[3]};
  } else {
    *reinterpret_cast<uint2*>(static_cast<std::uint16_t*>(view.data) + offset) =
        view.dtype == DType::kBFloat16 ? uint2{pack<bf16>(x[0], x[1]), pack<bf16>(x[2], x[3])}
                                       : uint2{pack<fp16>(x[0], x[1]), pack<fp16>(x[2], x[3])};
  }
}

}  // namespace headwater::cuda
