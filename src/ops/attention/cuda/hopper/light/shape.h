// The shapes of the light kernel's tiles.
#pragma once

#include <array>
#include <cstdint>

#include "ops/attention/cuda/hopper/forward/params.h"

namespace headwater::attention::cuda::hopper::light {

enum class Form : std::uint8_t {
  kLean,     // for the latency of a few tiles, and for decoding
  kTall,     // for many tiles with many keys, which two warpgroups share
  kCrowded,  // for many tiles with few keys, whose starts and ends the other blocks must hide
};

inline constexpr int kMostTiles = 6;  // that a block takes; two tall blocks leave room to describe no more

struct Shape {
  int groups;  // of 64 rows; 0 if a width lacks the form
  int keys;    // in a step
  int stages;
  int blocks;  // on a multiprocessor

  constexpr int rows() const { return groups * kGroupRows; }
  constexpr bool exists() const { return groups > 0; }
};

constexpr Shape shape_of(Width width, Form form) {
  constexpr Shape kLean[] = {{.groups = 1, .keys = 128, .stages = 2, .blocks = 3},
                             {.groups = 1, .keys = 64, .stages = 3, .blocks = 2},
                             {.groups = 1, .keys = 64, .stages = 3, .blocks = 2},
                             {.groups = 1, .keys = 64, .stages = 2, .blocks = 2},
                             {.groups = 1, .keys = 64, .stages = 3, .blocks = 1}};
  // At the wider widths the registers hold too few blocks of these.
  constexpr Shape kTall[std::size(kLean)] = {{.groups = 2, .keys = 128, .stages = 3, .blocks = 2}};
  constexpr Shape kCrowded[std::size(kLean)] = {{.groups = 1, .keys = 64, .stages = 2, .blocks = 5},
                                                {.groups = 1, .keys = 32, .stages = 2, .blocks = 4},
                                                {.groups = 1, .keys = 32, .stages = 2, .blocks = 4}};
  return (form == Form::kLean ? kLean : (form == Form::kTall ? kTall : kCrowded))[static_cast<int>(width)];
}

void launch_kernel(Width width, Form form, const ForwardParams& params, cudaStream_t stream);

}  // namespace headwater::attention::cuda::hopper::light
