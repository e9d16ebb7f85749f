// A chunk of tokens as it is replayed: where it lies, and its inputs in shared memory.
//
// A block takes one chunk, one key head and 32 keys. The chunk is cut into segments of 8 tokens, and warp w
// stages, sums and stores token w of each.
#pragma once

#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "ops/delta/cuda/recurrent/rule.h"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {

using namespace headwater::cuda;

inline constexpr int kReplayWarps = 8;
inline constexpr int kReplayThreads = kReplayWarps * kWarpSize;
inline constexpr int kSegment = kReplayWarps;  // tokens
inline constexpr int kPassValues = kReplayWarps * kQuad;
static_assert(kSliceKeys == kWarpSize && kPassValues == kWarpSize, "a lane stages one key and one value");

// One thread's place in the replay.
template <Rule kRule>
struct Chunk {
  static constexpr int kTokens = chunk_size(kRule);
  static constexpr int kSegments = kTokens / kSegment;

  const Problem& p;
  const int warp = warp_id();
  const int lane = lane_id();
  int key, key_head;
  int number, sequence, batch;  // ints, since each is below the number of blocks
  std::int64_t begin;
  int length;
  bool is_first, is_last;  // among the chunks of the sequence

  static std::int64_t blocks(const Problem& p) {
    return p.sequences.block_capacity(kTokens) * p.key_heads * ceil_div(p.key_dim, kSliceKeys);
  }

  HW_DEVICE explicit Chunk(const Problem& problem) : p(problem) {
    const int slices = ceil_div(p.key_dim, kSliceKeys);
    const int chunk_head = static_cast<int>(blockIdx.x / slices);
    key = static_cast<int>(blockIdx.x % slices) * kSliceKeys + lane;
    key_head = chunk_head % p.key_heads;
    number = chunk_head / p.key_heads;

    const Block block = p.sequences.block(number, kTokens);
    const Span whole = p.sequences.span(block.sequence);
    sequence = static_cast<int>(block.sequence);
    batch = static_cast<int>(block.span.batch);
    begin = block.span.begin;
    length = static_cast<int>(block.span.length);
    is_first = begin == whole.begin;
    is_last = begin + length == whole.begin + whole.length;
  }

  // This warp's token of a segment, and how many segments have one.
  HW_DEVICE int token(int segment) const { return segment * kSegment + warp; }
  HW_DEVICE int token_count() const { return ceil_div(length - warp, kSegment); }
  HW_DEVICE bool has_key() const { return key < p.key_dim; }

  HW_DEVICE std::int64_t tape_row(int segment, int head) const {
    return Tape::row(p, batch, begin + token(segment), head);
  }

  // This thread's key, or one value, of each of its warp's tokens.
  HW_DEVICE Fetched<kSegments> fetch_key(const View& view, int head) const {
    return fetch(view, head, key, has_key());
  }
  HW_DEVICE Fetched<kSegments> fetch_value(const View& view, int head, int value) const {
    return fetch(view, head, value, value < p.value_dim);
  }

  HW_DEVICE void store_key(const View& view, int segment, int head, float x) const {
    store_float(view, view.offset(batch, begin + token(segment), head, key), x);
  }

  HW_DEVICE GateChannel gate_channel(int head) const {
    return GateChannel::load(p.gate, head, has_key() ? key : 0);
  }

  // This thread's key and a quad of values: of S where the chunk starts, and of dS where it ends.
  HW_DEVICE float4 load_state(const Tape& tape, int head, int value) const {
    return is_first ? load_end(p.initial_state, head, value) : load_edge(tape.states, begin, head, value);
  }
  HW_DEVICE float4 load_d_state(const Tape& tape, const View& d_final_state, int head, int value) const {
    return is_last ? load_end(d_final_state, head, value)
                   : load_edge(tape.d_states, begin + kTokens, head, value);
  }

 private:
  HW_DEVICE Fetched<kSegments> fetch(const View& view, int head, int channel, bool exists) const {
    return {view, view.offset(batch, begin + warp, head, channel), kSegment * view.stride[1],
            exists ? token_count() : 0};
  }

  HW_DEVICE float4 load_end(const View& state, int head, int value) const {
    const int valid = state && has_key() ? p.value_dim - value : 0;
    const auto x =
        Fetched<kQuad>(state, state.offset(sequence, head, key, value), state.stride[3], valid).floats();
    return {x[0], x[1], x[2], x[3]};
  }

  HW_DEVICE float4 load_edge(const Checkpoints& states, std::int64_t edge, int head, int value) const {
    if (!has_key() || value >= p.value_dim) return {};
    return states.keys<kTokens>(p, batch, edge, head, value)[key];
  }
};

// What DPLR stages beside the inputs that every rule has.
template <Rule kRule>
struct StagedLowRank {};

template <>
struct StagedLowRank<Rule::kDplr> {
  static constexpr int kTokens = chunk_size(Rule::kDplr);

  float a[kTokens][kSliceKeys];
  float b[kTokens][kSliceKeys];
  alignas(16) float v[kTokens][kPassValues];
};

// The block's keys, and 32 values at a time. Tokens past the end of the chunk leave the state as it is: their
// decay is 1, and all else is 0.
template <Rule kRule>
struct Staged : StagedLowRank<kRule> {
  static constexpr bool kDplr = kRule == Rule::kDplr;
  static constexpr int kTokens = Chunk<kRule>::kTokens;
  static constexpr int kSegments = Chunk<kRule>::kSegments;

  float q[kTokens][kSliceKeys];
  float k[kTokens][kSliceKeys];
  float decay[kTokens][kSliceKeys];  // one float is enough here: its error grows over one chunk only
  alignas(16) float u[kTokens][kPassValues];
  alignas(16) float du[kTokens][kPassValues];  // times beta if there is one, which makes it KDA's dv
  alignas(16) float d_o[kTokens][kPassValues];

  HW_DEVICE void load_keys(const Chunk<kRule>& chunk, const Tape& tape, int head) {
    const Problem& p = chunk.p;
    const auto fetched_q = chunk.fetch_key(p.q, chunk.key_head);
    const auto fetched_k = chunk.fetch_key(p.k, chunk.key_head);
    const auto fetched_g = chunk.fetch_key(p.g, head);
    TokenScalars scalars[kSegments];
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      scalars[i] = i < chunk.token_count() ? load_scalars(tape, chunk.tape_row(i, head)) : TokenScalars{};
    }
    const GateChannel channel = chunk.gate_channel(head);
    if constexpr (kDplr) load_low_rank(chunk, head);

    const auto raw_q = fetched_q.floats();
    const auto raw_k = fetched_k.floats();
    const auto raw_g = fetched_g.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const int t = chunk.token(i);
      const float g = channel.log_decay(p.gate.form, p.gate.lower_bound, raw_g[i]);
      q[t][chunk.lane] = raw_q[i] * scalars[i].q_factor * p.scale;
      k[t][chunk.lane] = raw_k[i] * scalars[i].k_factor;
      decay[t][chunk.lane] = i < chunk.token_count() ? exp2_fast(kLog2E * g) : 1.0F;
    }
  }

  HW_DEVICE void load_values(const Chunk<kRule>& chunk, const Tape& tape, const View& gradient, int head,
                             int first) {
    const Problem& p = chunk.p;
    const int value = first + chunk.lane;
    const auto fetched_d_o = chunk.fetch_value(gradient, head, value);
    float beta[kSegments] = {};
    float e[kSegments] = {};
    float raw_du[kSegments] = {};
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i >= chunk.token_count() || value >= p.value_dim) continue;
      const std::int64_t row = chunk.tape_row(i, head);
      beta[i] = load_scalars(tape, row).beta;
      e[i] = tape.e[row * p.value_dim + value];
      raw_du[i] = tape.du[row * p.value_dim + value];
    }
    if constexpr (kDplr) {
      const auto raw_v = chunk.fetch_value(p.v, head, value).floats();
#pragma unroll
      for (int i = 0; i < kSegments; ++i) this->v[chunk.token(i)][chunk.lane] = raw_v[i];
    }

    const auto raw_d_o = fetched_d_o.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const int t = chunk.token(i);
      u[t][chunk.lane] = beta[i] * e[i];
      du[t][chunk.lane] = beta[i] * raw_du[i];
      d_o[t][chunk.lane] = raw_d_o[i];
    }
  }

 private:
  static HW_DEVICE TokenScalars load_scalars(const Tape& tape, std::int64_t row) {
    return kDplr ? TokenScalars{1.0F, 1.0F, 1.0F} : tape.scalars[row];
  }

  HW_DEVICE void load_low_rank(const Chunk<kRule>& chunk, int head) {
    const auto fetched_a = chunk.fetch_key(chunk.p.a, head);
    const auto raw_b = chunk.fetch_key(chunk.p.b, head).floats();
    const auto raw_a = fetched_a.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const LowRank low_rank = LowRank::of(chunk.p.key_rate, raw_a[i], raw_b[i]);
      this->a[chunk.token(i)][chunk.lane] = low_rank.a;
      this->b[chunk.token(i)][chunk.lane] = low_rank.b;
    }
  }
};

}  // namespace headwater::delta::cuda::recurrent
