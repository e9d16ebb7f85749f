// Products of a bf16 operand in registers and one in shared memory, by four warps that each own 16 rows.
//
// On Hopper they are wgmma: they run behind the warps' backs from begin_products() to finish_products(), and
// no operand or result may be touched in between. Elsewhere each warp multiplies alone and at once.
#pragma once

#include <cstdint>

#include "cuda/tile.cuh"

namespace headwater::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

// The operand in shared memory. It must be aligned to 1024 bytes.
inline constexpr int kStripWidth = 64;
using Strip = HalfTile<kFragmentSize, kStripWidth>;
inline constexpr int kStripFragments = kStripWidth / kFragmentSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The address in units of 16 bytes, 1024 bytes from one group of 8 rows to the next, and the 128-byte
// swizzle.
HW_DEVICE std::uint64_t describe(const Strip& strip, int column) {
  constexpr std::uint64_t kLayout = 64ULL << 32 | 1ULL << 62;
  return kLayout | (shared_address(&strip) / 16 + column / 8 + (1U << 16));
}

// Keeps the compiler from moving a use of the fragments across this point.
template <int kCount>
HW_DEVICE void pin(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (Fragment& fragment : fragments) {
#pragma unroll
    for (float& x : fragment.x) x = opaque(x);
  }
}

// After writing a strip, and before the barrier that hands it over.
HW_DEVICE void publish_strips() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kCount>
HW_DEVICE void begin_products(Fragment (&results)[kCount]) {
  pin(results);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

HW_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kCount>
HW_DEVICE void finish_products(Fragment (&results)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(results);
}

#define HW_RESULT(d) \
  "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
#define HW_OPERANDS(a, b) "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b)

// d[n] += a (16 columns of b[n], from `column` on)^T
template <int kCount>
HW_DEVICE void multiply_by_transposed(Fragment (&d)[kCount], const Left& a, const Strip* b, int column) {
  static_assert(kCount == 1 || kCount == 2);
  if constexpr (kCount == 1) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
        : HW_RESULT(d[0])
        : HW_OPERANDS(a, describe(*b, column)));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
        : HW_RESULT(d[0]), HW_RESULT(d[1])
        : HW_OPERANDS(a, describe(*b, column)));
  }
}

// d[0..3] += a b
HW_DEVICE void multiply_by(Fragment* d, const Left& a, const Strip& b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
      : HW_RESULT(d[0]), HW_RESULT(d[1]), HW_RESULT(d[2]), HW_RESULT(d[3])
      : HW_OPERANDS(a, describe(b, 0)));
}

#undef HW_RESULT
#undef HW_OPERANDS

// Moves registers from the warpgroups that need fewer than they were launched with to those that need more.
template <int kLaunched, int kWanted>
HW_DEVICE void set_registers() {
  if constexpr (kWanted > kLaunched) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWanted));
  if constexpr (kWanted < kLaunched) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWanted));
}

#else

HW_DEVICE void publish_strips() {}

template <int kCount>
HW_DEVICE void begin_products(Fragment (&)[kCount]) {}

HW_DEVICE void commit_products() {}

template <int kCount>
HW_DEVICE void finish_products(Fragment (&)[kCount]) {}

template <int kCount>
HW_DEVICE void multiply_by_transposed(Fragment (&d)[kCount], const Left& a, const Strip* b, int column) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) multiply(d[n], a, load<Right>(b[n], 0, column));
}

HW_DEVICE void multiply_by(Fragment* d, const Left& a, const Strip& b) {
  __syncwarp();  // or the loads for many strips all start at once, and a wide state has no room for them
#pragma unroll
  for (int n = 0; n < kStripFragments; ++n)
    multiply(d[n], a, load_transposed<Right>(b, 0, n * kFragmentSize));
}

template <int kLaunched, int kWanted>
HW_DEVICE void set_registers() {}

#endif

}  // namespace headwater::cuda
