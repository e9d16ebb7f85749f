// What the forward kernel's warps share: its sizes, and the buffers between them.
#pragma once

#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/hopper/forward/tile.cuh"
#include "ops/attention/cuda/hopper/pair.cuh"
#include "ops/attention/cuda/hopper/sync.cuh"

namespace headwater::attention::cuda::hopper {

enum BarrierName : std::uint8_t { kSetUp, kSetUpForFinder, kFirstTurn };

// The last two take only the calls for which is_plain() holds.
enum class Variant : std::uint8_t { kGeneral, kPlain, kPaired };

template <typename Element, Width kWidth, Variant kVariant>
struct ForwardConfig {
  using T = Element;
  static constexpr ForwardShape kShape = forward_shape(kWidth);
  static constexpr int kKeyDim = kShape.key_dim;
  static constexpr int kValueDim = kShape.value_dim;
  static constexpr int kGroups = kForwardRows / kGroupRows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr int kTileStages = 2 * kLargestBundle;  // a bundle in use, and the next
  static constexpr bool kSoftmaxBound = kShape.softmax_bound();
  static constexpr int kQueryStages = kWidth == Width::k64 ? 4 : 1;

  static constexpr bool kOptions = kVariant == Variant::kGeneral;
  static constexpr bool kPaired = kVariant == Variant::kPaired;
  static constexpr int kBlocks = kPaired ? 2 : 1;  // that share a tile's keys

  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  static constexpr int kLaunchRegisters = 168;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;

  static HW_DEVICE bool gathers(const ForwardParams& params) { return kOptions && params.gathers; }

  struct Shared {
    WideTile<kForwardRows, kKeyDim> q[kQueryStages];
    WideTile<kKeys, kKeyDim> k[kStages];
    WideTile<kKeys, kValueDim> v[kStages];
    ForwardTile tiles[kTileStages];
    Ring<kQueryStages> q_ring;
    // An item is a step's keys and the step before's values, so the first has no values and the last no keys.
    Ring<kStages> k_ring, v_ring;
    Ring<kTileStages> tile_ring;
    Barrier k_gathered[kStages], v_gathered[kStages];
    Barrier running_low;  // the keys of the current bundle are nearly all asked for
    Meetings finders, key_fetchers, value_fetchers;  // of a pair

    HW_DEVICE ForwardTile& tile(unsigned number) { return tiles[tile_ring.stage(number)]; }

    // Where every instruction counts, consumers wait once for both.
    HW_DEVICE Barrier& values_loaded(unsigned item) {
      return kSoftmaxBound ? k_ring.full(item) : v_ring.full(item);
    }

    HW_DEVICE auto& queries(unsigned number) { return q[q_ring.stage(number)]; }

    // Waits for the tile.
    HW_DEVICE int steps_of(unsigned number) {
      tile_ring.wait(number);
      return __shfl_sync(kAllLanes, tile(number).steps, 0);
    }
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace headwater::attention::cuda::hopper
