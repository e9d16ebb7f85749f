// The kernels of the chunked path, and what passes between them. docs/delta.md has the equations.
#pragma once

#include <cuda_runtime.h>

#include <array>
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

HW_HOST_DEVICE int count_panels(const Problem& problem) { return ceil_div(problem.key_dim, kPanel); }

HW_HOST_DEVICE int whole_quads(int count) { return ceil_div(count, 4) * 4; }

// The key dimension for which a scan is compiled.
constexpr int padded_key_dim(int key_dim) {
  return key_dim <= 128 ? ceil_div(key_dim, kPanel) * kPanel : 256;
}

// How many warpgroups of a scan may hold state, each a panel of values. With narrow keys, two blocks of one
// group fit on a multiprocessor. KDA's gate is too dear to be prepared twice for wide values.
constexpr int most_groups(Rule rule, int key_dim) {
  return key_dim > 128 || (rule != Rule::kKda && key_dim <= kPanel) ? 1 : 2;
}

// The number of the first block of a sequence's segment.
HW_HOST_DEVICE std::int64_t first_block_of(const Sequences& sequences, const Block& segment) {
  return sequences.first_block(segment.sequence, kBlock) +
         (segment.span.begin - sequences.span(segment.sequence).begin) / kBlock;
}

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

// What rounding to bf16 took from a scan's errors or their gradient. It is there for the chunks that are
// flagged as delicate (scan/likeness.cuh).
struct Remainders {
  TokenView values;
  std::uint8_t* flags = nullptr;
  int heads = 0;

  // For each chunk of a block.
  HW_HOST_DEVICE std::uint8_t* present(std::int64_t block, int head) const {
    return flags + (block * heads + head) * kChunksPerBlock;
  }

  // For a chunk that is counted from the start of a block, and may lie in a later one.
  HW_HOST_DEVICE std::uint8_t& present(std::int64_t block, int head, int chunk) const {
    return present(block + chunk / kChunksPerBlock, head)[chunk % kChunksPerBlock];
  }
};

// The vectors of key channels: k and q for rules with a key, and a, q, b and k for DPLR. Both start with the
// two that read the state, so that one product serves them.
enum : std::uint8_t { kOperandA, kOperandQ, kOperandB, kOperandK, kMostOperands };
using Operands = std::array<TokenView, kMostOperands>;

// A segment of a scan turns the state S that enters it into A + B S. There are two ways to find A and B.
enum class Summary : std::uint8_t {
  kNone,
  // The same scan, from [0 | I] with the input [X | 0], ends as [A | B].
  kDirect,
  // The scan in the other direction, from I with no input, ends as B^T. Its output U gives A = U^T X.
  kTransposed,
};

// A transposed summary is half as wide, which gains nothing with narrow keys. It would also round DPLR's v
// twice, which a direct one never does.
inline Summary summary_of(const Problem& problem) {
  return problem.rule != Rule::kDplr && problem.key_dim > kPanel ? Summary::kTransposed : Summary::kDirect;
}

// A scan turns v into o, or in reverse o's gradient into v's. Every result may be absent.
struct ScanParams {
  Problem problem;
  bool reverse = false;
  Operands operands;
  TokenView g;  // if each channel has one
  TokenView input, output;
  View first_state, last_state;  // in the order of the scan
  Checkpoints checkpoints;       // the state with which the scan enters each block
  TokenView errors;              // E; in reverse their gradient, unless that is the output
  TokenScales scales;            // in reverse, for rules with a key
  Remainders remainders;         // of the errors, or of their gradient

  // If not 0, the sequences are cut into segments of this many tokens, and the states above are the
  // segments'.
  int segment = 0;
  Summary summary = Summary::kNone;
  int identity_column = 0;  // where I starts in a summary's first state

  // Such a scan has no input, and its output is a summary's U.
  HW_HOST_DEVICE bool gives_weights() const { return summary == Summary::kTransposed; }

  // In reverse they meet only the input.
  HW_HOST_DEVICE bool has_queries() const { return !(reverse && gives_weights()); }

  // A sequence's or a segment's rows in the two states.
  HW_HOST_DEVICE std::int64_t first_row(int state) const {
    return segment == 0 ? problem.pool.read.of(state) : state;
  }
  HW_HOST_DEVICE std::int64_t last_row(int state) const {
    return segment == 0 ? problem.pool.write.of(state) : state;
  }

  // The rows of B are written in whole quads.
  HW_HOST_DEVICE int state_rows() const {
    return gives_weights() ? whole_quads(problem.key_dim) : problem.key_dim;
  }
  HW_HOST_DEVICE int state_columns() const {
    if (summary == Summary::kNone) return problem.value_dim;
    return summary == Summary::kDirect ? identity_column + whole_quads(problem.key_dim) : problem.key_dim;
  }
};

struct Summaries {
  int segment = 0;   // tokens; 0 if the sequences are scanned whole
  View matrices;     // fp32 [A | B] for each segment and head, in contiguous rows
  int b_column = 0;  // zeros pad A up to here, and B to whole quads

  // For transposed summaries: U in bf16, and the remainders of its split chunks.
  TokenView weights;
  Remainders remainders;
};

// What one panel of key channels adds to a token's gradients under the gated delta rule.
struct alignas(16) TokenShare {
  float balance;  // to the log decays of this token and the earlier ones
  float leaving;  // to those of the later ones
  float overlap;  // to those of all
  float beta;

  HW_HOST_DEVICE void operator+=(const TokenShare& other) {
    *this = {balance + other.balance, leaving + other.leaving, overlap + other.overlap, beta + other.beta};
  }
};

struct GradientParams {
  Problem problem;
  int heads_at_once = 1;  // neighbouring value heads that one block of the grid takes
  Operands operands;
  TokenView g, v;
  TokenView d_o, errors, d_errors;  // for rules with a key, d_errors is dV
  Remainders error_remainders, d_error_remainders;
  Checkpoints states, d_states;
  TokenScales scales;
  Operands d_operands;  // with a head for each block of the grid
  TokenView dg;
  View dbeta;
  GateSums gate_sums;            // one part for each block; absent without a gate
  TokenShare* shares = nullptr;  // [block, value head, panel, token]

  // A unit is a block of tokens and `heads_at_once` heads.
  HW_HOST_DEVICE std::int64_t units() const {
    return problem.sequences.block_capacity(kBlock) * (problem.value_heads / heads_at_once);
  }
};

template <Rule kRule, bool kHopper>
void launch_scan(const ScanParams& params, cudaStream_t stream);

// Makes each A of that scan's transposed summaries.
void gather_inputs(const ScanParams& scan, const Summaries& summaries, cudaStream_t stream);

// Leaves in each A's place the state that enters the segment, and writes the scan's last state.
void chain_segments(const ScanParams& scan, const Summaries& summaries, cudaStream_t stream);

// After both scans: every gradient but dV and the initial state's.
template <Rule kRule>
void block_gradients(const GradientParams& params, cudaStream_t stream);

// The gated delta rule's, for the units that are neither empty nor delicate.
bool fits_hopper_gradients(const GradientParams& params);
void hopper_gradients(const GradientParams& params, cudaStream_t stream);

// Each key head of `sums` gets the sum of `group` neighbouring heads of `parts`.
void sum_over_groups(const Problem& problem, int group, const TokenView& parts, const TokenView& sums,
                     cudaStream_t stream);

}  // namespace headwater::delta::cuda::chunked
