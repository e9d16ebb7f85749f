// What the forward kernel's warps share: its sizes, a tile's description, and the buffers between them.
#pragma once

#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/hopper/params.h"
#include "ops/attention/cuda/scores.cuh"

namespace headwater::attention::cuda::hopper {

// Some queries of some heads, and the keys that they attend to. Row r is query r / heads and head r % heads.
struct ForwardTile {
  Extent extent;
  Interval queries;
  Interval keys;
  Interval unmasked;                  // the steps whose keys every query sees
  std::int64_t o_offset, lse_offset;  // of the first row
  int key_head;
  DropoutBits dropout;
  int sequence;
  int head;  // the first

  int steps;  // at least 1; 0 marks the end of the work
};

template <typename Element, Width kWidth>
struct ForwardConfig {
  using T = Element;
  static constexpr ForwardShape kShape = forward_shape(kWidth);
  static constexpr int kKeyDim = kShape.key_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr int kTileStages = 4;

  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  static constexpr int kLaunchRegisters = kGroups == 2 ? 168 : 128;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 56;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 152;

  struct Shared {
    WideTile<kGroups * kGroupRows, kKeyDim> q;
    WideTile<kKeys, kKeyDim> k[kStages];
    WideTile<kKeys, kValueDim> v[kStages];
    ForwardTile tiles[kTileStages];
    Ring<1> q_ring;
    Ring<kStages> k_ring, v_ring;
    Ring<kTileStages> tile_ring;
    Barrier k_gathered[kStages], v_gathered[kStages];
    Barrier running_low;  // the keys of the current tile are nearly all asked for

    HW_DEVICE const ForwardTile& tile(unsigned number) const { return tiles[tile_ring.stage(number)]; }

    // Waits for the tile.
    HW_DEVICE int steps_of(unsigned number) const {
      tile_ring.wait(number);
      return __shfl_sync(kAllLanes, tile(number).steps, 0);
    }
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace headwater::attention::cuda::hopper
