// Elements and quads of a state in global memory, which holds it in fp32 or, in a pool, maybe in bf16.
#pragma once

#include <cstdint>

#include "cuda/scalar.cuh"

namespace headwater::cuda {

// Calls f with the view's element type as a template argument.
template <typename F>
HW_DEVICE void with_storage(const View& view, F f) {
  if (view.dtype == DType::kFloat32) return f.template operator()<float>();
  f.template operator()<bf16>();
}

HW_DEVICE float load_single(const float* from) { return *from; }
HW_DEVICE float load_single(const bf16* from) { return __bfloat162float(*from); }

HW_DEVICE void store_single(float* to, float x) { *to = x; }
HW_DEVICE void store_single(bf16* to, float x) { *to = __float2bfloat16_rn(x); }

// These give zeros for what does not exist. They are spelled out, or the compiler would branch round each
// load. It would also merge quads with a neighbouring branch's single elements, and so split them in four.
#define HW_LOAD_IF(exists, load) "{ .reg .pred p; setp.ne.b32 p, " exists ", 0; @p ld.global.ca." load "; }"

HW_DEVICE float load_single(const float* from, bool exists) {
  float x = 0.0F;
  asm volatile(HW_LOAD_IF("%2", "f32 %0, [%1]") : "+f"(x) : "l"(from), "r"(int{exists}) : "memory");
  return x;
}

HW_DEVICE float load_single(const bf16* from, bool exists) {
  std::uint32_t bits = 0;
  asm volatile(HW_LOAD_IF("%2", "u16 %0, [%1]") : "+r"(bits) : "l"(from), "r"(int{exists}) : "memory");
  return unpack<bf16>(bits).x;
}

// A decoding step's block takes part of each row. The first to ask brings in its neighbour's too.
HW_DEVICE float4 load_quad(const float* from, bool exists = true) {
  float4 x{};
  asm volatile(HW_LOAD_IF("%5", "L2::256B.v4.f32 {%0, %1, %2, %3}, [%4]")
               : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
               : "l"(from), "r"(int{exists})
               : "memory");
  return x;
}

HW_DEVICE float4 load_quad(const bf16* from, bool exists = true) {
  std::uint32_t low = 0, high = 0;
  asm volatile(HW_LOAD_IF("%3", "L2::128B.v2.b32 {%0, %1}, [%2]")
               : "+r"(low), "+r"(high)
               : "l"(from), "r"(int{exists})
               : "memory");
  // Or the compiler may carry both the bits and the floats through a later loop, and spill.
  const float2 first = unpack<bf16>(low), second = unpack<bf16>(high);
  return {opaque(first.x), opaque(first.y), opaque(second.x), opaque(second.y)};
}

#undef HW_LOAD_IF

static __device__ const float4 kZeros = {};

// A long run of conditional loads spills, so there the padding is loaded too. Finding the zeros' address
// misses the constant cache, which would cost a short kernel 0.2 us.
template <typename E>
HW_DEVICE const E* or_zeros(bool exists, const E* at) {
  return exists ? at : reinterpret_cast<const E*>(&kZeros);
}

HW_DEVICE void store_quad(float* to, const float4& x) {
  asm volatile("st.global.wb.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

HW_DEVICE void store_quad(bf16* to, const float4& x) {
  asm volatile("st.global.wb.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(pack<bf16>(x.x, x.y)),
               "r"(pack<bf16>(x.z, x.w))
               : "memory");
}

}  // namespace headwater::cuda
