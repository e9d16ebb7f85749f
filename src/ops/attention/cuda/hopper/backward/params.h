// The shapes of the backward kernel's tiles, and what the host hands it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/launch.h"
#include "cuda/tensor_map.h"
#include "ops/attention/cuda/hopper/order.h"
#include "ops/attention/cuda/hopper/width.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda::hopper {

using headwater::cuda::RaggedMap;

inline constexpr int kBackwardKeys = 2 * kGroupRows;  // in a tile

struct BackwardShape {
  int key_dim, value_dim;
  int queries;  // in a step
  int stages;
  int blocks = 1;  // that share a tile

  // dq^T is made 64 channels at a time.
  constexpr int sums_in_block() const { return queries * ceil_div(key_dim, kGroupRows) * kGroupRows; }
};

constexpr BackwardShape backward_shape(Width width) {
  constexpr BackwardShape kShapes[] = {
      {.key_dim = 64, .value_dim = 64, .queries = 128, .stages = 2},
      {.key_dim = 96, .value_dim = 96, .queries = 64, .stages = 3},
      {.key_dim = 128, .value_dim = 128, .queries = 64, .stages = 3},
      {.key_dim = 192, .value_dim = 128, .queries = 48, .stages = 3},
      {.key_dim = 256, .value_dim = 256, .queries = 64, .stages = 2, .blocks = 2}};
  return kShapes[static_cast<int>(width)];
}

constexpr int statistics_bytes(int queries) { return 8 * queries + 32; }

// A block of queries of one head has its own stretch of each array, at its number in Sequences times the
// heads, plus its head.
struct QueryBlocks {
  std::byte* statistics = nullptr;  // what the main kernel needs of each row
  float* dq = nullptr;              // in the order of its accumulators
  unsigned* turns = nullptr;        // the additions so far, in the deterministic mode; two for a pair
};

// Some keys of one key head. Its steps go backwards round the query blocks that see them, and within each
// over some of the group's heads. Tiles that run together thus meet at the same queries in L2.
struct BackwardTile {
  Extent extent;
  Interval keys;
  Interval heads;
  std::int64_t first_block;  // the number of the sequence's first query block
  Interval blocks;           // within the sequence
  int start;                 // the block of the first step
  int key_head;
  int share;
  int steps;  // negative if there is no tile
};

struct TileQueue {
  unsigned tickets;
  bool complete;  // no offsets fall, so every tile that another waits for in the deterministic mode exists
};

// How the work on a tile of keys is divided among blocks.
struct Shares {
  int heads = 1;
  int queries = 1;

  HW_HOST_DEVICE int count() const { return heads * queries; }
};

struct BackwardParams {
  RaggedMap q, k, v, d_o;
  Problem problem;
  Backward gradients;
  QueryBlocks blocks;
  Order order;  // a lane is a key head and a share
  unsigned tile_count = 0;
  BackwardTile* tiles = nullptr;  // by ticket
  TileQueue* queue = nullptr;
  unsigned given_tickets = 0;  // none, or one that each block or pair need not draw
  // With more than one share, dk and dv are first written as fp32 parts.
  Shares shares;
  Parts dk, dv;
};

void launch_preparation(Width width, const BackwardParams& params, cudaStream_t stream);
void launch_backward(Width width, const BackwardParams& params, int blocks, cudaStream_t stream);
void launch_conversion(Width width, const BackwardParams& params, cudaStream_t stream);

}  // namespace headwater::attention::cuda::hopper
