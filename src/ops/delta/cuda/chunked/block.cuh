// What the warps of the gradient kernel share: one block's dO, dV and E, their scores, and the tokens'
// scales.
#pragma once

#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/decay.cuh"

namespace headwater::delta::cuda::chunked {

inline constexpr int kBlockWarps = kPanel / kFragmentSize;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;
inline constexpr int kSlice = 128;  // value channels in shared memory at a time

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

// A strictly lower 64 x 64 matrix, by its ten 16 x 16 tiles.
struct Triangle {
  static constexpr int kTiles = kChunksPerBlock * (kChunksPerBlock + 1) / 2;
  HalfTile<kChunk, kChunk> tiles[kTiles];

  HW_DEVICE const auto& operator()(int i, int j) const { return tiles[i * (i + 1) / 2 + j]; }
  static HW_DEVICE int row_of(int tile) { return (tile >= 1) + (tile >= 3) + (tile >= 6); }
  static HW_DEVICE int column_of(int tile) { return tile - row_of(tile) * (row_of(tile) + 1) / 2; }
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
  HalfTile<kBlock, kSlice> d_o, dv, errors;
  Triangle q_scores, a_scores;  // dO E^T and dV E^T
  ChannelTiles warps[kBlockWarps];
  PerToken q_scale, k_scale, beta;
  PerToken own_score;  // the diagonal of dO E^T
  GateTable<kMaxHeadDim> gate;
};

struct BlockJob {
  std::int64_t number;
  Span tokens;
  int head;
};

template <int kRows, int kColumns>
HW_DEVICE void convert_to_bf16(HalfTile<kRows, kColumns>& tile) {
  const auto convert = [](std::uint32_t pair) {
    return pack<bf16>(unpack<fp16>(pair).x, unpack<fp16>(pair).y);
  };
#pragma unroll 2
  for (int i = threadIdx.x; i < kRows * tile.kPieces; i += kBlockThreads) {
    const uint4 x = tile.data[i];
    tile.data[i] = {convert(x.x), convert(x.y), convert(x.z), convert(x.w)};
  }
}

HW_DEVICE void fetch_slice(BlockTiles& tiles, const GradientParams& params, const BlockJob& job, int first) {
  fetch<kBlockThreads>(tiles.d_o, window(params.d_o, job.tokens, job.head).from_column(first), TokenOrder{});
  fetch<kBlockThreads>(tiles.dv, window(params.dv, job.tokens, job.head).from_column(first), TokenOrder{});
  fetch<kBlockThreads>(tiles.errors, window(params.errors, job.tokens, job.head).from_column(first),
                       TokenOrder{});
}

template <typename T>
HW_DEVICE void await_slice(BlockTiles& tiles) {
  wait_for_copies();
  __syncthreads();
  if constexpr (std::is_same_v<T, fp16>) {  // the states and E need bf16's range, and operands must agree
    convert_to_bf16(tiles.d_o);
    convert_to_bf16(tiles.dv);
    __syncthreads();
  }
}

// Calls f(first value channel) with each slice in shared memory. The first slice is there on entry, unless
// there are several, which then take turns.
template <typename T, typename F>
HW_DEVICE void for_each_slice(BlockTiles& tiles, const GradientParams& params, const BlockJob& job, F f) {
#pragma unroll 1
  for (int first = 0; first < params.problem.value_dim; first += kSlice) {
    if (params.problem.value_dim > kSlice) {
      __syncthreads();  // all are done with the last slice
      fetch_slice(tiles, params, job, first);
      await_slice<T>(tiles);
    }
    f(first);
  }
}

HW_DEVICE void load_token_scales(BlockTiles& tiles, const GradientParams& params, const BlockJob& job) {
  const int token = threadIdx.x;
  if (token >= kBlock) return;
  const Problem& problem = params.problem;
  float2 scales{};
  float beta = 0.0F;
  if (token < job.tokens.length) {
    scales = params.scales.at(job.tokens.batch, job.tokens.begin + token, job.head);
    beta =
        load_float(problem.beta, problem.beta.offset(job.tokens.batch, job.tokens.begin + token, job.head));
  }
  tiles.q_scale[token] = scales.x;
  tiles.k_scale[token] = scales.y;
  tiles.beta[token] = activate_beta(beta, problem.beta_activation);
  for (ChannelTiles& warp : tiles.warps) warp.dbeta[token] = 0.0F;
}

// Each warp computes half of one triangle.
template <typename T>
HW_DEVICE void compute_scores(BlockTiles& tiles, const GradientParams& params, const BlockJob& job,
                              int warp) {
  constexpr int kShare = Triangle::kTiles / 2;
  const bool of_q = warp < 2;
  const int first_tile = warp % 2 * kShare;
  Fragment scores[kShare];
  for_each_slice<T>(tiles, params, job, [&](int first) {
#pragma unroll
    for (int value = 0; value < kSlice; value += kFragmentSize) {
      if (value % kPanel == 0 && first + value >= params.problem.value_dim) break;
#pragma unroll
      for (int n = 0; n < kShare; ++n) {
        multiply(scores[n],
                 load<Left>(of_q ? tiles.d_o : tiles.dv, kChunk * Triangle::row_of(first_tile + n), value),
                 load<Right>(tiles.errors, kChunk * Triangle::column_of(first_tile + n), value));
      }
    }
  });
#pragma unroll
  for (int n = 0; n < kShare; ++n) {
    const int chunk = Triangle::row_of(first_tile + n);
    if (chunk == Triangle::column_of(first_tile + n)) {
      if (of_q && holds_diagonal()) {
        tiles.own_score[kChunk * chunk + TokenOrder{}(Fragment::row(0))] = diagonal(scores[n]).x[0];
        tiles.own_score[kChunk * chunk + TokenOrder{}(Fragment::row(2))] = diagonal(scores[n]).x[1];
      }
      scores[n] =
          generate([&](int i) { return token_of(i) < TokenOrder{}(Fragment::row(i)) ? scores[n][i] : 0.0F; });
    }
    store(narrow(scores[n]), (of_q ? tiles.q_scores : tiles.a_scores).tiles[first_tile + n]);
  }
}

}  // namespace headwater::delta::cuda::chunked
