// The shapes of the Hopper kernels' tiles, and what the host hands them.
#pragma once

#include <cstdint>

#include "cuda/launch.h"
#include "cuda/tensor_map.h"
#include "ops/attention/cuda/hopper/order.h"
#include "ops/attention/cuda/pages.h"
#include "ops/attention/cuda/paths.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda::hopper {

using headwater::cuda::RaggedMap;

inline constexpr int kGroupRows = 64;  // of one warpgroup's products

// Head sizes are padded with zeros to the first of these that holds them.
enum class Width : std::uint8_t { k64, k128, k192By128, k256 };

struct ForwardShape {
  int key_dim, value_dim;
  int groups;  // of consumers
  int keys;    // in a step
  int stages;
  bool queries_in_registers;

  constexpr int rows() const { return groups * kGroupRows; }
};

constexpr ForwardShape forward_shape(Width width) {
  constexpr ForwardShape kShapes[] = {
      {.key_dim = 64, .value_dim = 64, .groups = 3, .keys = 96, .stages = 4, .queries_in_registers = true},
      {.key_dim = 128, .value_dim = 128, .groups = 2, .keys = 128, .stages = 3, .queries_in_registers = true},
      {.key_dim = 192,
       .value_dim = 128,
       .groups = 2,
       .keys = 128,
       .stages = 2,
       .queries_in_registers = false},
      {.key_dim = 256,
       .value_dim = 256,
       .groups = 2,
       .keys = 80,
       .stages = 2,
       .queries_in_registers = false}};
  return kShapes[static_cast<int>(width)];
}

struct ForwardParams {
  RaggedMap q;
  RaggedMap k, v;  // of a step, or of part of a page; unset if `gathers`
  Problem problem;
  Partials results;
  Order order;  // a lane is a split of the keys, and q.heads heads
  Pages pages;
  bool gathers = false;  // steps do not consist of whole boxes of pages, so keys are copied row by row
  int row_to_query = 0;  // 2^16 / q.heads, rounded up
  unsigned tile_count = 0;
  unsigned* tickets = nullptr;  // zero; counts the tiles taken up after each block's first, if there are any
};

inline constexpr int kBackwardKeys = 2 * kGroupRows;  // in a tile

struct BackwardShape {
  int key_dim, value_dim;
  int queries;  // in a step
  int stages;
  int parts = 1;  // blocks that make the same scores, and share out the channels
};

constexpr BackwardShape backward_shape(Width width) {
  constexpr BackwardShape kShapes[] = {
      {.key_dim = 64, .value_dim = 64, .queries = 128, .stages = 2},
      {.key_dim = 128, .value_dim = 128, .queries = 64, .stages = 3},
      {.key_dim = 192, .value_dim = 128, .queries = 48, .stages = 3},
      {.key_dim = 256, .value_dim = 256, .queries = 32, .stages = 2, .parts = 2}};
  return kShapes[static_cast<int>(width)];
}

constexpr int statistics_bytes(int queries) { return 8 * queries + 32; }

// A block of queries of one head has its own stretch of each array, at its number in Sequences times the
// heads, plus its head.
struct QueryBlocks {
  std::byte* statistics = nullptr;  // what the main kernel needs of each row
  float* dq = nullptr;              // in the order of its accumulators
  unsigned* turns = nullptr;        // each part's additions to dq so far, in the deterministic mode
};

// For the deterministic mode, in which a tile waits for those before it.
struct TileQueue {
  unsigned tickets;
  bool complete;  // no offsets fall, so every tile that another waits for exists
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
  Order order;  // a lane is a key head, a share, and a part of the channels
  TileQueue* queue = nullptr;
  // With more than one share, dk and dv are first written as fp32 parts.
  Shares shares;
  Parts dk, dv;
};

void launch_forward(Width width, const ForwardParams& params, int blocks, cudaStream_t stream);
void launch_preparation(Width width, const BackwardParams& params, cudaStream_t stream);
void launch_backward(Width width, const BackwardParams& params, cudaStream_t stream);
void launch_conversion(Width width, const BackwardParams& params, cudaStream_t stream);

}  // namespace headwater::attention::cuda::hopper
