// The gradients that reach a block's tokens from outside it, through the states at its ends, for 16 key
// channels. Fragments have channels for rows and tokens for columns, and no decay yet.
#pragma once

#include "ops/delta/cuda/chunked/gradients/values.cuh"

namespace headwater::delta::cuda::chunked {

// Asks for one panel of a block's two states to be brought into L2. L2 holds about 100 KB for each running
// block, so this should come only just ahead of the use.
HW_DEVICE void prefetch_states(const GradientParams& params, const BlockJob& job, int panel) {
  constexpr int kPiecesPerLine = 8;
  constexpr int kLines = kBlockWarps * kWarpSize / kPiecesPerLine;  // for each group of values
  if (panel * kPanel >= params.problem.key_dim) return;
  const std::int64_t first =
      params.states.at(job.number, job.head, panel * kBlockWarps, 0) - params.states.data;
#pragma unroll 1
  for (unsigned i = thread_id(); i < params.states.value_groups * kLines; i += kBlockThreads) {
    const unsigned piece = i / kLines * params.states.key_groups * kWarpSize + i % kLines * kPiecesPerLine;
    prefetch_line(params.states.data + first + piece);
    prefetch_line(params.d_states.data + first + piece);
  }
}

template <int kWriters>
struct Outside {
  // S times the readers' vectors, and dS' times the writers'.
  Roles<Fragment, kWriters> chunks[kChunksPerBlock];
  Fragment states;  // dS' S^T

  template <typename AnyValues>
  HW_DEVICE Outside(const AnyValues& values, bool held, const GradientParams& params, const BlockJob& job,
                    int channel) {
    values.for_each_slice(held, [&](int first, int count) {
      const auto at = [&](const Checkpoints& checkpoints) {
        return checkpoints.at(job.number, job.head, channel / kFragmentSize, first / kFragmentSize);
      };
      read_states(values.tiles(), at(params.states), at(params.d_states),
                  params.states.key_groups * kWarpSize, count);
    });
  }

  // The row sums of S * dS', each in one of the row's four lanes.
  HW_DEVICE PerRow overlap() const { return holds_diagonal() ? diagonal(states) : PerRow{}; }

 private:
  static HW_DEVICE Left load_checkpoint(const uint4* operand) {
    const uint4 x = __ldcs(operand + lane_id());
    return {{{x.x, x.y, x.z, x.w}}};
  }

  // Over the slice in shared memory. The checkpoints are those of its first values.
  template <typename Tiles>
  HW_DEVICE void read_states(const Tiles& tiles, const uint4* state, const uint4* d_state, int stride,
                             int values) {
    constexpr int kAhead = kPanel / kFragmentSize;
    Left s[kAhead], ds[kAhead];
    const auto request = [&](int n) {
      s[n] = load_checkpoint(state);
      ds[n] = load_checkpoint(d_state);
      state += stride;
      d_state += stride;
    };
#pragma unroll
    for (int n = 0; n < kAhead; ++n) request(n);
#pragma unroll 1
    for (int first = 0; first < values; first += kPanel) {
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        const Left rows = transpose(s[n]), d_rows = transpose(ds[n]);
        multiply(states, d_rows, rows);
        if (first + kPanel < values) request(n);
        read_values(tiles, rows, d_rows, first + n * kFragmentSize);
      }
    }
  }

  template <typename Tiles>
  HW_DEVICE void read_values(const Tiles& tiles, const Left& s, const Left& ds, int value) {
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) {
      multiply(chunks[c].q, s, load<Right>(tiles.d_o(), kChunk * c, value));
      multiply(chunks[c].a, s, load<Right>(tiles.d_errors, kChunk * c, value));
      tiles.for_each_written([&](int w, const auto& written) {
        multiply(chunks[c].b[w], ds, load<Right>(written, kChunk * c, value));
      });
    }
  }
};

}  // namespace headwater::delta::cuda::chunked
