// The shapes of the persistent forward kernel's tiles, and what the host hands it or the light one.
#pragma once

#include "cuda/launch.h"
#include "cuda/tensor_map.h"
#include "ops/attention/cuda/hopper/forward/head_start.h"
#include "ops/attention/cuda/hopper/order.h"
#include "ops/attention/cuda/hopper/width.h"
#include "ops/attention/cuda/pages.h"
#include "ops/attention/cuda/paths.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda::hopper {

using headwater::cuda::RaggedMap;

inline constexpr int kForwardRows = 2 * kGroupRows;  // in a tile
inline constexpr int kLargestBundle = 8;             // of tiles that are claimed together

struct ForwardShape {
  int key_dim, value_dim;
  int keys;  // in a step
  int stages;
  bool queries_in_registers;

  // The softmax takes longer than the products, so a step is made as short as it can be.
  constexpr bool softmax_bound() const { return key_dim < 128; }
};

constexpr ForwardShape forward_shape(Width width) {
  constexpr ForwardShape kShapes[] = {
      {.key_dim = 64, .value_dim = 64, .keys = 128, .stages = 4, .queries_in_registers = true},
      {.key_dim = 96, .value_dim = 96, .keys = 128, .stages = 3, .queries_in_registers = true},
      {.key_dim = 128, .value_dim = 128, .keys = 128, .stages = 3, .queries_in_registers = true},
      {.key_dim = 192, .value_dim = 128, .keys = 128, .stages = 2, .queries_in_registers = false},
      {.key_dim = 256, .value_dim = 256, .keys = 80, .stages = 2, .queries_in_registers = false}};
  return kShapes[static_cast<int>(width)];
}

struct ForwardParams {
  RaggedMap q;
  RaggedMap k, v;  // of a step, or of part of a page; unset if `gathers`
  HeadStart head_starts[2];
  Problem problem;
  Partials results;
  Order order;  // a lane is a split of the keys, and q.heads heads
  Pages pages;
  bool plain = false;  // see tiling.h for these two
  bool ragged = false;
  bool gathers = false;  // steps do not consist of whole boxes of pages, so keys are copied row by row
  int row_to_query = 0;  // 2^16 / q.heads, rounded up
  unsigned group = 0;
  unsigned tile_count = 0;

  Bundles bundles;

  // For the persistent kernel alone.
  bool paired = false;         // two blocks share a tile's keys, and take q.tokens of its queries each
  unsigned* claims = nullptr;  // counts the bundles taken up after each team's first, if there are any
};

void launch_forward(Width width, const ForwardParams& params, cudaStream_t stream);

}  // namespace headwater::attention::cuda::hopper
