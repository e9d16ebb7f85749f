// The shapes of the light kernel's tiles.
#pragma once

#include "ops/attention/cuda/hopper/forward/params.h"

namespace headwater::attention::cuda::hopper::light {

struct Shape {
  int groups;  // of 64 rows
  int keys;    // in a step
  int stages;
  int blocks;  // on a multiprocessor

  constexpr int rows() const { return groups * kGroupRows; }
};

// Only at the narrowest width do the registers hold two blocks of two warpgroups.
constexpr bool can_pair(Width width) { return width == Width::k64; }

constexpr Shape shape_of(Width width, bool paired) {
  constexpr Shape kPaired{.groups = 2, .keys = 128, .stages = 3, .blocks = 2};
  constexpr Shape kShapes[] = {{.groups = 1, .keys = 128, .stages = 2, .blocks = 3},
                               {.groups = 1, .keys = 64, .stages = 3, .blocks = 2},
                               {.groups = 1, .keys = 64, .stages = 3, .blocks = 2},
                               {.groups = 1, .keys = 64, .stages = 2, .blocks = 2},
                               {.groups = 1, .keys = 64, .stages = 3, .blocks = 1}};
  return paired ? kPaired : kShapes[static_cast<int>(width)];
}

void launch_kernel(Width width, bool paired, const ForwardParams& params, cudaStream_t stream);

}  // namespace headwater::attention::cuda::hopper::light
