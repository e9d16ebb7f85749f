// A barrier in shared memory, by which warps with different roles hand a buffer back and forth.
#pragma once

#include <cstdint>

#include "cuda/ptx.cuh"

namespace headwater::cuda {

class Barrier {
 public:
  // By one thread, with a __syncthreads() before the first use.
  HW_DEVICE void init(int warps) { init_for_threads(warps * kWarpSize); }

  HW_DEVICE void init_for_threads(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(threads)
                 : "memory");
  }

  // Counts once for each thread. Those who wait see what it wrote before.
  HW_DEVICE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(&state_))
                 : "memory");
  }

  // The same, once this thread's copy_async() calls have landed.
  HW_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  // Until all have arrived for this round, counted from 0. No one may fall two rounds behind.
  HW_DEVICE void wait(int round) const {
    while (!has_passed(round & 1)) {
    }
  }

 private:
  HW_DEVICE bool has_passed(int parity) const {
#if __CUDA_ARCH__ >= 900
#define HW_POLL "try_wait"
#else
#define HW_POLL "test_wait"
#endif
    std::uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier." HW_POLL ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(shared_address(&state_)), "r"(parity)
                 : "memory");
#undef HW_POLL
    return passed != 0;
  }

  std::uint64_t state_;
};

}  // namespace headwater::cuda
