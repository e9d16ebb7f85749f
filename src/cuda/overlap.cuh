// The device side of Launch::overlaps: programmatic dependent launch. Before Hopper, both calls do nothing.
#pragma once

#include "cuda/scalar.cuh"

namespace headwater::cuda {

// Until the stream's previous kernel has finished, and its writes can be seen.
HW_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a next kernel that overlaps may start and go as far as its wait.
HW_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace headwater::cuda
