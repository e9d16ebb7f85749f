// The triangular solve of one chunk, by one warp.
#pragma once

#include "cuda/tile.cuh"

namespace headwater::delta::cuda::chunked {

using namespace headwater::cuda;

using System = Tile<float, 2 * kFragmentSize, kFragmentSize>;

// With T = (I + L)^-1 for a strictly lower L, writes T - I above M T.
//
// Each of those 32 rows solves x (I + L) = b, for a row b of -L or of M, so each lane substitutes for one, in
// fp32. Series in powers of L would suit tensor cores, but they blow up when keys are nearly parallel.
HW_DEVICE void solve(const Fragment& minus_l, const Fragment& m, System& system,
                     HalfTile<2 * kFragmentSize, kFragmentSize>& solved) {
#pragma unroll
  for (int i = 0; i < Fragment::kElements; i += 2) {
    const int row = Fragment::row(i);
    const int column = Fragment::column(i);
    reinterpret_cast<float2&>(system.at(row, column)) = {minus_l[i], minus_l[i + 1]};
    reinterpret_cast<float2&>(system.at(kFragmentSize + row, column)) = {m[i], m[i + 1]};
  }
  __syncwarp();

  const auto read = [&](int row, int piece, float* to) {
    const float4 four = reinterpret_cast<const float4&>(system.piece(row, piece));
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  };
  float x[kFragmentSize];
#pragma unroll
  for (int piece = 0; piece < System::kPieces; ++piece) read(lane_id(), piece, x + 4 * piece);
#pragma unroll
  for (int i = kFragmentSize - 1; i > 0; --i) {
    float row[kFragmentSize];
#pragma unroll
    for (int j = 0; j < i; ++j) {
      if (j % 4 == 0) read(i, j / 4, row + j);
      x[j] = fmaf(x[i], row[j], x[j]);
    }
  }

#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    const float* y = x + 8 * piece;
    solved.piece(lane_id(), piece) = {pack<bf16>(y[0], y[1]), pack<bf16>(y[2], y[3]), pack<bf16>(y[4], y[5]),
                                      pack<bf16>(y[6], y[7])};
  }
}

}  // namespace headwater::delta::cuda::chunked
