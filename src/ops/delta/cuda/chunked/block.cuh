// The gradient kernel's shared memory, and the order in which it holds tokens.
#pragma once

#include "cuda/split.cuh"
#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/gate.cuh"

namespace headwater::delta::cuda::chunked {

inline constexpr int kBlockWarps = kPanel / kFragmentSize;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;

// Tiles hold a chunk's tokens in this order, so that a lane's four columns of a fragment are four tokens in a
// row and a sum along time is mostly local.
struct TokenOrder {
  HW_HOST_DEVICE constexpr int operator()(unsigned row) const {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }
};

HW_DEVICE int token_of(int element) { return 4 * (lane_id() % 4) + Fragment::column_slot(element); }

struct PerToken {
  PerColumn groups[kBlock / 4];

  HW_DEVICE float& operator[](unsigned token) { return groups[token / 4].x[token % 4]; }
  HW_DEVICE PerColumn& chunk(int index) { return groups[4 * index + lane_id() % 4]; }
};

// Of one chunk's readers against one chunk's writers.
template <typename Precision>
struct ScoreTiles {
  typename Precision::template Of<HalfTile<kChunk, kChunk>> q, a;  // dO E^T and dV E^T
};

template <typename Precision>
struct ValueTiles {
  static constexpr int kSlice = Precision::kSplit ? 64 : 128;  // value channels at a time
  using Slice = HalfTile<kBlock, kSlice>;

  Slice d_o;
  typename Precision::template Of<Slice> dv, errors;
  ScoreTiles<Precision> triangle[kChunksPerBlock * (kChunksPerBlock + 1) / 2];  // strictly lower

  HW_DEVICE ScoreTiles<Precision>& scores(int i, int j) { return triangle[i * (i + 1) / 2 + j]; }
};

// One warp's 16 key channels. The gradients replace the inputs.
struct ChannelTiles {
  HalfTile<kBlock, kFragmentSize> q, k;
  union {
    HalfTile<kBlock, kFragmentSize> g;
    Tile<float, kBlock, kFragmentSize> wide_g;
  };
  PerToken dbeta;  // the warp's share
};

struct BlockTiles {
  union {
    ValueTiles<Coarse> coarse;
    ValueTiles<Fine> fine;
  };
  ChannelTiles warps[kBlockWarps];
  PerToken q_scale, k_scale, beta, beta_slope;
  PerToken own_score;  // the diagonal of dO E^T
  GateTable<kMaxHeadDim> gate;

  template <typename Precision>
  HW_DEVICE ValueTiles<Precision>& values() {
    if constexpr (Precision::kSplit) {
      return fine;
    } else {
      return coarse;
    }
  }
};

struct BlockJob {
  std::int64_t number;
  Span tokens;
  int head, key_head;
};

}  // namespace headwater::delta::cuda::chunked
