// The gradients that are sums along a row of the state:
//
//   dq = S' do       dk = G u - Z dv       dg = rowsum(dZ * Z)
//
// With u and dv on the tape, each element of S and of dS is a scalar recurrence of its own. A block takes one
// chunk, one key head and 32 keys, and goes through that head's value heads and their values, 32 at a time. A
// lane takes a key and a warp a quad of values.
//
// dg needs Z while dS runs backward. A thread first walks the chunk forward and keeps S at the start of each
// segment of 8 tokens. Then, last segment first, it replays the segment into registers and walks back through
// it.
#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "cuda/launch.h"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {
namespace {

using namespace headwater::cuda;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSegment = kWarps;  // tokens: warp w stages, sums and stores token w of each segment
constexpr int kSegments = kChunk / kSegment;
constexpr int kPassValues = kWarps * kQuad;
static_assert(kPassValues == kWarpSize, "a lane stages one value");

enum Gradient : std::uint8_t { kDq, kDk, kDg, kGradients };

// Tokens past the end of the chunk leave the state as it is: their decay is 1, and all else is 0.
struct Shared {
  float q[kChunk][kWarpSize];
  float k[kChunk][kWarpSize];
  float decay[kChunk][kWarpSize];  // one float is enough here: its error grows over one chunk only
  alignas(16) float u[kChunk][kPassValues];
  alignas(16) float dv[kChunk][kPassValues];
  alignas(16) float d_o[kChunk][kPassValues];
  float shares[kWarps][kGradients][kSegment][kWarpSize];  // of one segment
  float totals[kGradients][kChunk][kWarpSize];            // each is touched by one thread only
};

HW_DEVICE float4 operator*(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

// a x + y
HW_DEVICE float4 axpy(float a, float4 x, float4 y) {
  return {fmaf(a, x.x, y.x), fmaf(a, x.y, y.y), fmaf(a, x.z, y.z), fmaf(a, x.w, y.w)};
}

HW_DEVICE float dot(float4 x, float4 y) { return fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, x.x * y.x))); }

class Worker {
 public:
  HW_DEVICE Worker(const Problem& problem, const Tape& tape, Shared& shared)
      : p_(problem), tape_(tape), shared_(shared) {
    const int slices = ceil_div(p_.key_dim, kWarpSize);
    const int chunk_head = static_cast<int>(blockIdx.x / slices);
    key_ = static_cast<int>(blockIdx.x % slices) * kWarpSize + lane_;
    key_head_ = chunk_head % p_.key_heads;
    number_ = chunk_head / p_.key_heads;

    const Block chunk = p_.sequences.block(number_, kChunk);
    const Span whole = p_.sequences.span(chunk.sequence);
    sequence_ = static_cast<int>(chunk.sequence);
    batch_ = static_cast<int>(chunk.span.batch);
    begin_ = chunk.span.begin;
    length_ = static_cast<int>(chunk.span.length);
    is_first_ = begin_ == whole.begin;
    is_last_ = begin_ + length_ == whole.begin + whole.length;
  }

  HW_DEVICE void run(const Backward& gradients) {
    clear(kDq);
    clear(kDk);
    const int group = p_.value_heads / p_.key_heads;
    for (int head = key_head_ * group; head < (key_head_ + 1) * group; ++head) {
      clear(kDg);
      stage_keys(head);
      for (int first = 0; first < p_.value_dim && length_ > 0; first += kPassValues) {
        stage_values(gradients.d_o, head, first + lane_);
        const int value = first + warp_ * kQuad;
        const float4 s = is_first_ ? load_end(p_.initial_state, head, value)
                                   : load_edge(tape_.states, begin_, head, value);
        const float4 ds = is_last_ ? load_end(gradients.d_final_state, head, value)
                                   : load_edge(tape_.d_states, begin_ + kChunk, head, value);
        __syncthreads();
        replay(s, ds);  // ends with a barrier, after which the staged tokens may be replaced
      }
      store_dg(gradients.dg, head);
    }
    store(tape_.dq, kDq, p_.scale);
    store(tape_.dk, kDk, 1.0F);
  }

 private:
  // This warp's token of a segment, and how many segments have one.
  HW_DEVICE int token(int segment) const { return segment * kSegment + warp_; }
  HW_DEVICE int token_count() const { return ceil_div(length_ - warp_, kSegment); }
  HW_DEVICE bool has_key() const { return key_ < p_.key_dim; }

  HW_DEVICE Fetched<kSegments> fetch(const View& view, int head, int channel, bool exists) const {
    return {view, view.offset(batch_, begin_ + warp_, head, channel), kSegment * view.stride[1],
            exists ? token_count() : 0};
  }

  HW_DEVICE std::int64_t tape_row(int segment, int head) const {
    return Tape::row(p_, batch_, begin_ + token(segment), head);
  }

  HW_DEVICE GateChannel gate_channel(int head) const {
    return GateChannel::load(p_.gate, head, has_key() ? key_ : 0);
  }

  HW_DEVICE void clear(Gradient which) {
    for (int i = 0; i < kSegments; ++i) shared_.totals[which][token(i)][lane_] = 0.0F;
  }

  HW_DEVICE void stage_keys(int head) {
    const auto fetched_q = fetch(p_.q, key_head_, key_, has_key());
    const auto fetched_k = fetch(p_.k, key_head_, key_, has_key());
    const auto fetched_g = fetch(p_.g, head, key_, has_key());
    TokenScalars scalars[kSegments] = {};
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i < token_count()) scalars[i] = tape_.scalars[tape_row(i, head)];
    }
    const GateChannel channel = gate_channel(head);

    const auto q = fetched_q.floats();
    const auto k = fetched_k.floats();
    const auto raw = fetched_g.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const float g = channel.log_decay(p_.gate.form, p_.gate.lower_bound, raw[i]);
      shared_.q[token(i)][lane_] = q[i] * scalars[i].q_factor * p_.scale;
      shared_.k[token(i)][lane_] = k[i] * scalars[i].k_factor;
      shared_.decay[token(i)][lane_] = i < token_count() ? exp2_fast(kLog2E * g) : 1.0F;
    }
  }

  HW_DEVICE void stage_values(const View& d_o, int head, int value) {
    const auto fetched = fetch(d_o, head, value, value < p_.value_dim);
    float beta[kSegments] = {};
    float r[kSegments] = {};
    float du[kSegments] = {};
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i >= token_count() || value >= p_.value_dim) continue;
      const std::int64_t row = tape_row(i, head);
      beta[i] = tape_.scalars[row].beta;
      r[i] = tape_.r[row * p_.value_dim + value];
      du[i] = tape_.du[row * p_.value_dim + value];
    }
    const auto gradient = fetched.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      shared_.u[token(i)][lane_] = beta[i] * r[i];
      shared_.dv[token(i)][lane_] = beta[i] * du[i];
      shared_.d_o[token(i)][lane_] = gradient[i];
    }
  }

  // This thread's quad of a state at one end of the sequence.
  HW_DEVICE float4 load_end(const View& state, int head, int value) const {
    const int valid = state && has_key() ? p_.value_dim - value : 0;
    const auto x =
        Fetched<kQuad>(state, state.offset(sequence_, head, key_, value), state.stride[3], valid).floats();
    return {x[0], x[1], x[2], x[3]};
  }

  HW_DEVICE float4 load_edge(const Checkpoints& states, std::int64_t edge, int head, int value) const {
    return has_key() && value < p_.value_dim ? states.keys(p_, batch_, edge, head, value)[key_] : float4{};
  }

  HW_DEVICE float4 quad(const float (&values)[kPassValues]) const {
    return reinterpret_cast<const float4*>(values)[warp_];
  }

  HW_DEVICE void replay(float4 s, float4 ds) {
    // A stack whose top is starts[0]. Shifting it keeps the indices constant, and so keeps it in registers.
    float4 starts[kSegments] = {s};
    const int last = (length_ - 1) / kSegment;
#pragma unroll 1
    for (int segment = 0; segment < last; ++segment) {
#pragma unroll
      for (int i = kSegments - 1; i > 0; --i) starts[i] = starts[i - 1];
#pragma unroll
      for (int i = 0; i < kSegment; ++i) {
        const int t = segment * kSegment + i;
        starts[0] = axpy(shared_.k[t][lane_], quad(shared_.u[t]), shared_.decay[t][lane_] * starts[0]);
      }
    }

#pragma unroll 1
    for (int segment = last; segment >= 0; --segment) {
      ds = replay_segment(segment, starts[0], ds);
#pragma unroll
      for (int i = 1; i < kSegments; ++i) starts[i - 1] = starts[i];
      __syncthreads();
      add_shares(segment);
      __syncthreads();  // the next segment overwrites the shares
    }
  }

  // From S at the segment's start and dS at its end, to dS at its start.
  HW_DEVICE float4 replay_segment(int segment, float4 s, float4 ds) {
    auto& shares = shared_.shares[warp_];
    float4 z[kSegment];
#pragma unroll
    for (int i = 0; i < kSegment; ++i) {
      const int t = segment * kSegment + i;
      z[i] = shared_.decay[t][lane_] * s;
      s = axpy(shared_.k[t][lane_], quad(shared_.u[t]), z[i]);
      shares[kDq][i][lane_] = dot(s, quad(shared_.d_o[t]));
    }
#pragma unroll
    for (int i = kSegment - 1; i >= 0; --i) {
      const int t = segment * kSegment + i;
      const float4 dv = quad(shared_.dv[t]);
      const float4 g = axpy(shared_.q[t][lane_], quad(shared_.d_o[t]), ds);
      const float4 dz = axpy(-shared_.k[t][lane_], dv, g);
      ds = shared_.decay[t][lane_] * dz;
      shares[kDk][i][lane_] = dot(g, quad(shared_.u[t])) - dot(z[i], dv);
      shares[kDg][i][lane_] = dot(dz, z[i]);
    }
    return ds;
  }

  HW_DEVICE void add_shares(int segment) {
#pragma unroll
    for (int which = 0; which < kGradients; ++which) {
      float sum = shared_.totals[which][token(segment)][lane_];
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += shared_.shares[other][which][warp_][lane_];
      shared_.totals[which][token(segment)][lane_] = sum;
    }
  }

  HW_DEVICE void store(const View& view, Gradient which, float scale) const {
    for (int i = 0; i < token_count() && has_key(); ++i) {
      store_float(view, view.offset(batch_, begin_ + token(i), key_head_, key_),
                  scale * shared_.totals[which][token(i)][lane_]);
    }
  }

  // Takes dg back through the gate. A chunk number that is not in use still writes its part of the sums.
  HW_DEVICE void store_dg(const View& dg, int head) {
    const auto fetched = fetch(p_.g, head, key_, has_key());
    const GateChannel channel = gate_channel(head);
    const auto raw = fetched.floats();
    GateGradient sum = {};
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i >= token_count() || !has_key()) break;
      const GateGradient share =
          channel.gradient(p_.gate.form, p_.gate.lower_bound, raw[i], shared_.totals[kDg][token(i)][lane_]);
      store_float(dg, dg.offset(batch_, begin_ + token(i), head, key_), share.raw);
      sum = {sum.raw + share.raw, sum.a_log + share.a_log};
    }
    if (tape_.gate_sums.parts > 0) store_gate_sums(head, sum);
  }

  HW_DEVICE void store_gate_sums(int head, GateGradient sum) {
    auto& shares = shared_.shares[0];
    shares[0][warp_][lane_] = sum.raw;
    shares[1][warp_][lane_] = sum.a_log;
    __syncthreads();
    if (warp_ < 2 && has_key()) {
      float total = 0.0F;
      for (int other = 0; other < kWarps; ++other) total += shares[warp_][other][lane_];
      float* sums = warp_ == 0 ? tape_.gate_sums.dt_bias : tape_.gate_sums.a_log;
      sums[(std::int64_t{number_} * p_.value_heads + head) * p_.key_dim + key_] = total;
    }
    __syncthreads();  // the next head overwrites the shares
  }

  const Problem& p_;
  const Tape& tape_;
  Shared& shared_;
  const int warp_ = warp_id();
  const int lane_ = lane_id();
  int key_, key_head_;
  int number_, sequence_, batch_;  // ints, since each is below the number of blocks
  std::int64_t begin_;
  int length_;
  bool is_first_, is_last_;  // among the chunks of the sequence
};

__global__ void __launch_bounds__(kThreads, 2)
    replay_chunks(const Problem problem, const Backward gradients, const Tape tape) {
  extern __shared__ float4 memory[];
  Worker(problem, tape, *reinterpret_cast<Shared*>(memory)).run(gradients);
}

}  // namespace

void differentiate(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream) {
  const std::int64_t blocks =
      problem.sequences.block_capacity(kChunk) * problem.key_heads * ceil_div(problem.key_dim, kWarpSize);
  launch(replay_chunks, {"the recurrence's gradients", blocks, kThreads, sizeof(Shared), stream}, problem,
         gradients, tape);
}

}  // namespace headwater::delta::cuda::recurrent
