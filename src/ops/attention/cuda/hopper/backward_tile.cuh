// What the backward pass's kernels and warps share: its sizes, a tile's steps, and the buffers between them.
#pragma once

#include <bit>

#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/hopper/params.h"
#include "ops/attention/cuda/score_gradients.cuh"

namespace headwater::attention::cuda::hopper {

// Of one block of queries of one head. Rows past the sequence's end have an lse of +inf.
template <int kQueries>
struct Statistics {
  ColumnVector<kQueries> lse;  // times log2(e) if plain
  ColumnVector<kQueries> delta;
  DropoutBits dropout;
  float slope;
  bool plain;  // plain_weights() serves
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
  int part;   // of the channels
  int steps;  // negative if there is no tile
};

// It holds all that it needs, since shared memory answers slowly while products run.
class BackwardStep {
 public:
  HW_DEVICE BackwardStep(const Problem& problem, const BackwardTile& tile)
      : block(tile.start),
        head(tile.heads.begin),
        index((static_cast<int>(tile.first_block) + block) * problem.heads + head),
        heads_(tile.heads),
        blocks_(tile.blocks) {}

  HW_DEVICE void advance(const Problem& problem) {
    const bool wraps = head + 1 == heads_.end;
    const int next_head = wraps ? heads_.begin : head + 1;
    const int next_block = wraps ? (block == blocks_.begin ? blocks_.end : block) - 1 : block;
    index += (next_block - block) * problem.heads + next_head - head;
    block = next_block;
    head = next_head;
    ++number;
  }

  int number = 0;
  int block;
  int head;
  int index;  // in QueryBlocks

 private:
  Interval heads_, blocks_;
};

template <typename Element, Width kWidth>
struct BackwardConfig {
  using T = Element;
  static constexpr BackwardShape kShape = backward_shape(kWidth);
  static constexpr int kKeyDim = kShape.key_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kKeys = kBackwardKeys;
  static constexpr int kQueries = kShape.queries;
  static constexpr int kStages = kShape.stages;
  static_assert(sizeof(Statistics<kQueries>) == statistics_bytes(kQueries));

  // A warpgroup says that it has stored a step's dS only once it has finished reading the step before's. With
  // three buffers that also tells the other which it may overwrite.
  static constexpr unsigned kHandovers = 3;
  static constexpr int kHandoverWidth = std::bit_ceil<unsigned>(kQueries);  // so that none straddles a panel

  static constexpr int kGroups = 2;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  static constexpr int kLaunchRegisters = 168;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = 240;

  // A tile makes this share of the gradients' channels.
  static constexpr int kParts = kShape.parts;
  static constexpr int kOwnKeyDim = kKeyDim / kParts;
  static constexpr int kOwnValueDim = kValueDim / kParts;

  // dq^T is made in slices of 64 channels, and if there is only one of those, of half the queries.
  static constexpr int kQuerySlices = kKeyDim == kPanelWidth ? kGroups : 1;
  static constexpr int kSlices = kKeyDim / kPanelWidth * kQuerySlices;
  static constexpr int kOwnSlices = kSlices / kParts;
  static constexpr int kSliceFragments = kQueries / kQuerySlices / kFragmentSize;
  static HW_DEVICE int slice_panel(int slice) { return slice / kQuerySlices; }
  static HW_DEVICE int slice_query(int slice) {
    return slice % kQuerySlices * kSliceFragments * kFragmentSize;
  }

  // Where a thread of a warpgroup adds the first half of its first fragment; each further half lies one
  // warpgroup on.
  static HW_DEVICE float4* slice_sums(const QueryBlocks& blocks, std::int64_t index, int slice) {
    return reinterpret_cast<float4*>(blocks.dq + index * (kQueries * kKeyDim)) +
           (slice * 2 * kSliceFragments * kWarpgroupSize + thread_id() % kWarpgroupSize);
  }

  static HW_DEVICE Interval queries_of(const BackwardTile& tile, int block) {
    return {block * kQueries, min((block + 1) * kQueries, tile.extent.query_count())};
  }

  struct Shared {
    WideTile<kKeys, kKeyDim> k;
    WideTile<kKeys, kValueDim> v;
    WideTile<kQueries, kKeyDim> q[kStages];
    WideTile<kQueries, kValueDim> d_o[kStages];
    WideTile<kKeys, kHandovers * kHandoverWidth> ds;
    Statistics<kQueries> statistics[kStages];
    BackwardTile tile;
    Barrier keys_loaded;
    Ring<kStages> query_ring;
    Barrier ds_stored[kHandovers], ds_readable[kHandovers];
    Ring<2> permits;  // to add to dq, in the deterministic mode
    Barrier added[2];
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace headwater::attention::cuda::hopper
