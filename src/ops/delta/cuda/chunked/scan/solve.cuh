// The triangular solve of one chunk, by one warp.
#pragma once

#include "cuda/split.cuh"
#include "cuda/warpgroup.cuh"

namespace headwater::delta::cuda::chunked {

using namespace headwater::cuda;

// How the tokens of a chunk pass one kind of write on to each other: what a reads of it, above what q reads.
union Mixer {
  using System = Tile<float, 2 * kFragmentSize, kFragmentSize>;
  using Matrices = HalfTile<2 * kFragmentSize, kFragmentSize>;

  Strip scratch;  // free for the panels, until the scores are known
  System system;
  Split<Matrices> matrices;
};

// With T = (I + L)^-1 for a strictly lower L, writes T - I above M T.
//
// Each of those 32 rows solves x (I + L) = b, for a row b of -L or of M, so each lane substitutes for one, in
// fp32. Series in powers of L would suit tensor cores, but they blow up when keys are nearly parallel.
HW_DEVICE void solve(const Fragment& minus_l, const Fragment& m, bool with_remainders, Mixer& mixer) {
  using System = Mixer::System;
  System& system = mixer.system;
  const unsigned lane = lane_id();
#pragma unroll
  for (int i = 0; i < Fragment::kElements; i += 2) {
    const auto pair_at = [&](int first_row) -> float2& {
      uint4& piece = system.piece(first_row + 8 * Fragment::row_slot(i), i / 4 * 2, lane / 4, lane % 4 / 2);
      return reinterpret_cast<float2*>(&piece)[lane % 2];
    };
    pair_at(0) = {minus_l[i], minus_l[i + 1]};
    pair_at(kFragmentSize) = {m[i], m[i + 1]};
  }
  __syncwarp();

  const auto read = [&](int row, int piece, float* to) {
    const float4 four = reinterpret_cast<const float4&>(system.piece(row, piece));
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  };
  float x[kFragmentSize];
#pragma unroll
  for (int piece = 0; piece < System::kPieces; ++piece) read(lane, piece, x + 4 * piece);
#pragma unroll
  for (int i = kFragmentSize - 1; i > 0; --i) {
    float row[kFragmentSize];
#pragma unroll
    for (int j = 0; j < i; ++j) {
      if (j % 4 == 0) read(i, j / 4, row + j);
      x[j] = fmaf(x[i], row[j], x[j]);
    }
  }

  __syncwarp();  // the solution takes the system's place
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    const Fragment eight = generate([&](int i) { return x[8 * piece + i]; });
    const auto write = [&](auto& tile, const Left& y) {
      tile.piece(lane, piece) = {y.x[0], y.x[1], y.x[2], y.x[3]};
    };
    write(mixer.matrices.high, narrow(eight));
    if (with_remainders) write(mixer.matrices.low, remainder(eight, narrow(eight)));
  }
}

}  // namespace headwater::delta::cuda::chunked
