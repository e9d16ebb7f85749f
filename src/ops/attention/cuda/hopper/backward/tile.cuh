// What the backward pass's kernels and warps share: its sizes, a tile's steps, and the buffers between them.
#pragma once

#include <bit>
#include <type_traits>

#include "cuda/ring.cuh"
#include "cuda/warpgroup.cuh"
#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/hopper/backward/params.h"
#include "ops/attention/cuda/hopper/pair.cuh"
#include "ops/attention/cuda/hopper/sync.cuh"
#include "ops/attention/cuda/score_gradients.cuh"

namespace headwater::attention::cuda::hopper {

// How the sums of a block's dq are made. Short sequences are bound by their traffic, so none is spent on
// fragments past the last query, and where only one tile contributes, it stores its result rounded.
class SumsForm {
 public:
  SumsForm() = default;
  HW_DEVICE SumsForm(int queries, bool rounded) : bits_(rounded ? -queries : queries) {}

  HW_DEVICE int queries() const { return abs(bits_); }
  HW_DEVICE bool rounded() const { return bits_ < 0; }
  HW_DEVICE bool adds_all(int queries) const { return bits_ == queries; }

  // By a whole warp, to keep it in a uniform register.
  HW_DEVICE SumsForm broadcast() const { return {__shfl_sync(kAllLanes, bits_, 0), false}; }

 private:
  int bits_ = 0;
};

struct BlockSums {
  int index = -1;  // in QueryBlocks; negative for no block, whose form has no queries
  SumsForm form;
};

// Of one block of queries of one head. Rows past the sequence's end have an lse of +inf.
template <int kQueries>
struct Statistics {
  ColumnVector<kQueries> lse;  // times log2(e) if plain
  ColumnVector<kQueries> delta;
  DropoutBits dropout;
  float slope;
  SumsForm sums;
  bool plain;  // plain_weights() serves
};

// A cursor over a tile's steps. It holds all that it needs, since shared memory answers slowly while products
// run.
class BackwardStep {
 public:
  HW_DEVICE BackwardStep(const Problem& problem, const BackwardTile& tile, int first_number)
      : number(first_number),
        block(tile.start),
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

  int number;  // counts the steps of all the block's tiles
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

  // The blocks that share a tile.
  static constexpr int kBlocks = kShape.blocks;
  static constexpr bool kPaired = kBlocks == 2;
  static constexpr int kOwnKeys = kBackwardKeys / kBlocks;
  static constexpr int kScoredQueries = kQueries / kBlocks;  // by one warpgroup
  static HW_DEVICE int rank() { return kPaired ? rank_in_pair() : 0; }
  static HW_DEVICE int first_own_key() { return rank() * kOwnKeys; }

  // dq^T is made in slices of 64 channels, and if there is only one of those, of half the queries.
  static constexpr int kQuerySlices = kKeyDim == kPanelWidth ? kGroups : 1;
  static constexpr int kSlices = ceil_div(kKeyDim, kPanelWidth) * kQuerySlices;
  static constexpr int kSliceFragments = kQueries / kQuerySlices / kFragmentSize;
  using Slice = Fragment[kSliceFragments];
  static HW_DEVICE int slice_panel(int slice) { return slice / kQuerySlices; }
  static HW_DEVICE int slice_query(int slice) {
    return slice % kQuerySlices * kSliceFragments * kFragmentSize;
  }

  // A warp has 16 of a slice's channels, which at some widths may all be padding.
  static HW_DEVICE bool has_channels(int slice) {
    return kKeyDim % kPanelWidth == 0 ||
           slice_panel(slice) * kPanelWidth +
                   static_cast<int>(threadIdx.x / kWarpSize % kWarpgroupWarps) * kFragmentSize <
               kKeyDim;
  }

  static HW_DEVICE bool is_used(int slice, int fragment, const SumsForm& form) {
    return has_channels(slice) && fragment * kFragmentSize < form.queries() - slice_query(slice);
  }

  static constexpr int kSumsInBlock = kShape.sums_in_block();

  // Where a thread of a warpgroup adds the first half of its first fragment; each further half lies one
  // warpgroup on. A rounded fragment takes the place of its first half.
  static HW_DEVICE float4* slice_sums(const QueryBlocks& blocks, std::int64_t index, int slice) {
    return reinterpret_cast<float4*>(blocks.dq + index * kSumsInBlock) +
           (slice * 2 * kSliceFragments * kWarpgroupSize + thread_id() % kWarpgroupSize);
  }

  static HW_DEVICE Interval queries_of(const BackwardTile& tile, int block) {
    return {block * kQueries, min((block + 1) * kQueries, tile.extent.query_count())};
  }

  struct LoneHandover {
    WideTile<kOwnKeys, kHandovers * kHandoverWidth> ds;
  };

  struct PairedHandover {
    WideTile<kOwnKeys, kQueries> ds[2], twin_ds;
    HalfTile<kOwnKeys, kQueries> p;
  };

  struct Shared {
    WideTile<kOwnKeys, kKeyDim> k;
    WideTile<kOwnKeys, kValueDim> v;
    WideTile<kQueries, kKeyDim> q[kStages];
    WideTile<kQueries, kValueDim> d_o[kStages];
    std::conditional_t<kPaired, PairedHandover, LoneHandover> handover;
    Statistics<kQueries> statistics[kStages];
    BackwardTile tiles[2];
    Ring<2> tile_ring;
    Ring<1> key_ring;
    Ring<kStages> query_ring;
    Barrier ds_stored[kHandovers], ds_readable[kHandovers];  // before and after relay_ds()
    Ring<2> permits;                                         // to add to dq, in the deterministic mode
    Barrier added[2];                                        // the consumers have used a permit
    Meetings fetchers, relays;                               // of a pair

    // Calls f(tile, its number, its steps) until the work ends. By a whole warp, like all below.
    template <typename F>
    HW_DEVICE void for_each_tile(F f) {
      int first_step = 0;
      for (unsigned number = 0;; ++number) {
        tile_ring.wait(number);
        const BackwardTile& tile = tiles[tile_ring.stage(number)];
        const int steps = __shfl_sync(kAllLanes, tile.steps, 0);
        if (steps < 0) return;
        f(tile, number, Interval{first_step, first_step + steps});
        first_step += steps;
        __syncwarp();
        tile_ring.release_by_lane(number);
      }
    }

    HW_DEVICE void hand_over(unsigned step) {
      __syncwarp();
      if (elect_one()) ds_stored[step % kHandovers].arrive();
    }

    // Step -1 counts as handed over.
    HW_DEVICE void await_ds(int step) const {
      const unsigned later = step + kHandovers;
      ds_readable[later % kHandovers].wait(static_cast<int>(later / kHandovers) - 1);
    }
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace headwater::attention::cuda::hopper
