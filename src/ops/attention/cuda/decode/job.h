// What the decode kernel is given.
#pragma once

#include <cuda_runtime.h>

#include "ops/attention/cuda/decode/schedule.h"
#include "ops/attention/cuda/merge.h"
#include "ops/attention/cuda/pages.h"

namespace headwater::attention::cuda::decode {

struct Job {
  Problem problem;
  Pages pages;
  Schedule schedule;
  Forward results;

  // For tiles in several parts; absent if the schedule has no slots.
  Forward partials;                 // fp32 [1, slot, head]
  Placement* placements = nullptr;  // [batch, time]
};

void launch_kernel(const Job& job, cudaStream_t stream);

}  // namespace headwater::attention::cuda::decode
