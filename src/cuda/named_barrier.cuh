// A block's 16 barriers in hardware, for parts of the block. Each opens once kThreads have come, in whole
// warps. Name 0 is also __syncthreads()'s.
#pragma once

#include "cuda/ptx.cuh"

namespace headwater::cuda {

template <int kThreads>
HW_DEVICE void sync_at(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

template <int kThreads>
HW_DEVICE void arrive_at(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

}  // namespace headwater::cuda
