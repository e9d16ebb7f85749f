// The kernels of the chunked path, and what passes between them. docs/kda.md has the equations.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/gate_sums.h"
#include "cuda/token_view.h"
#include "ops/delta/params.h"

namespace headwater::delta::cuda::chunked {

using headwater::cuda::GateSums;
using headwater::cuda::TokenView;

inline constexpr int kChunk = 16;  // tokens in one step of a scan
inline constexpr int kBlock = 64;  // tokens between checkpoints, and in one unit of the gradient kernel
inline constexpr int kChunksPerBlock = kBlock / kChunk;
inline constexpr int kPanel = 64;  // heads are padded to whole panels of this many channels

// The key dimension for which a scan is compiled.
constexpr int padded_key_dim(int key_dim) {
  return key_dim <= 128 ? ceil_div(key_dim, kPanel) * kPanel : 256;
}

// How many warpgroups of a scan may hold state, each a panel of values.
constexpr int most_groups(int key_dim) { return key_dim <= 128 ? 2 : 1; }

// One bf16 state for each block and head, as the 16 x 16 operands that a scan's warps hold: [value, key,
// lane].
struct Checkpoints {
  uint4* data = nullptr;
  int heads = 0;
  int key_groups = 0;
  int value_groups = 0;

  HW_HOST_DEVICE int state_size() const { return key_groups * value_groups * 32; }
  HW_HOST_DEVICE uint4* at(std::int64_t block, int head, int key_group, int value_group) const {
    return data + (block * heads + head) * state_size() + (value_group * key_groups + key_group) * 32;
  }
};

// What q and k are multiplied by: 1 over their norms if asked for, and the scale. [batch, time, value head].
struct TokenScales {
  float2* data = nullptr;
  std::int64_t tokens = 0;
  int heads = 0;

  HW_HOST_DEVICE float2& at(std::int64_t batch, std::int64_t token, int head) const {
    return data[(batch * tokens + token) * heads + head];
  }
};

// What rounding to bf16 took from a scan's E or dV. Only delicate chunks have it (see prepare.cuh).
struct Remainders {
  TokenView values;
  std::uint8_t* flags = nullptr;
  int heads = 0;

  // For each chunk of a block.
  HW_HOST_DEVICE std::uint8_t* present(std::int64_t block, int head) const {
    return flags + (block * heads + head) * kChunksPerBlock;
  }
};

// Forward it turns v into o; in reverse, o's gradient into v's. Every result may be absent.
struct ScanParams {
  Problem problem;
  bool reverse = false;
  TokenView q, k, g;
  TokenView input, output;
  View first_state, last_state;  // in the order of the scan
  Checkpoints checkpoints;       // the state with which the scan enters each block
  TokenView errors;              // forward only
  TokenScales scales;            // reverse only
  Remainders remainders;         // of the errors, or in reverse of the output

  // If not 0, the sequences are cut into segments of this many tokens, and the states above are the
  // segments'.
  int segment = 0;
  // If so, a segment starts from [0 | I] with values [V | 0], and ends as its summary. Its rows are
  // contiguous, and whole pieces of four.
  bool summarize = false;

  HW_HOST_DEVICE int identity_column() const { return ceil_div(problem.value_dim, kPanel) * kPanel; }
  HW_HOST_DEVICE int state_columns() const {
    return summarize ? identity_column() + ceil_div(problem.key_dim, 4) * 4 : problem.value_dim;
  }
};

struct GradientParams {
  Problem problem;
  TokenView q, k, g;
  TokenView d_o, dv, errors;
  Remainders dv_remainders, error_remainders;
  Checkpoints states, d_states;
  TokenScales scales;
  TokenView dq, dk;  // for each value head
  TokenView dg;
  View dbeta;
  GateSums gate_sums;  // one part for each block; absent without a gate
};

void scan_on_hopper(const ScanParams& params, cudaStream_t stream);
void scan_on_any_gpu(const ScanParams& params, cudaStream_t stream);
// Takes the scan that wrote the summaries, and leaves in their place the state that enters each segment.
void chain_segments(const ScanParams& summarizing, const View& first_state, const View& last_state,
                    cudaStream_t stream);
void block_gradients(const GradientParams& params, cudaStream_t stream);
void sum_over_groups(const Problem& problem, const TokenView& parts, const TokenView& sums,
                     cudaStream_t stream);

}  // namespace headwater::delta::cuda::chunked
