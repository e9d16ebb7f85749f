// Copies by Hopper's copy engine. One thread starts each; what lies outside the tensor arrives as zeros.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/tensor_map.h"

namespace headwater::cuda {

inline constexpr int kBoxBytes = kBoxTokens * kBoxRowBytes;

// The first element of a box.
struct Corner {
  int batch, token, head, column;
};

// True in one lane of the warp. Unlike lane_id() == 0, it lets the compiler keep addresses in uniform
// registers.
HW_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Makes the barrier's round also wait for this many boxes. It comes before the thread's own arrival.
HW_DEVICE void expect_boxes(Barrier& barrier, int boxes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(boxes * kBoxBytes)
               : "memory");
}

// `to` is a tile with rows of 128 bytes, aligned to 1024.
HW_DEVICE void fetch_box(void* to, const CUtensorMap& map, const Corner& at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

}  // namespace headwater::cuda
