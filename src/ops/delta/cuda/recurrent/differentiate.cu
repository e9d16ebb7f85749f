// The gradients that are sums along a row of the state: dq, dk, dg, da and db.
//
// A block takes one chunk, one key head and 32 keys. It replays the chunk for each of that head's value heads
// and for their values, 32 at a time, and then takes the totals back to the tensors as they were given.
#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/lanes.cuh"
#include "cuda/launch.h"
#include "ops/delta/cuda/recurrent/chunk.cuh"
#include "ops/delta/cuda/recurrent/replay.cuh"
#include "ops/delta/cuda/recurrent/rule.h"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {
namespace {

template <Rule kRule>
class Worker {
 public:
  HW_DEVICE Worker(const Problem& problem, const Tape& tape, Replay<kRule>& replay)
      : p_(problem), tape_(tape), replay_(replay), chunk_(problem) {}

  HW_DEVICE void run(const Backward& gradients) {
    for (int which = 0; which < Replay<kRule>::kGradients; ++which) replay_.clear(chunk_, which);
    if constexpr (kRule == Rule::kDplr) {
      add_head(gradients, chunk_.key_head);
      store(gradients.dg, kDg, 1.0F);
      store_low_rank(gradients.da, gradients.db);
    } else {
      const int group = p_.value_heads / p_.key_heads;
      for (int head = chunk_.key_head * group; head < (chunk_.key_head + 1) * group; ++head) {
        add_head(gradients, head);
        if (p_.rule == Rule::kGatedDelta) {
          store_dg_slice(head);
        } else {
          store_dg(gradients.dg, head);
        }
        replay_.clear(chunk_, kDg);
      }
    }
    store(tape_.dq, kDq, p_.scale);
    store(tape_.dk, kDk, 1.0F);
  }

 private:
  static constexpr int kSegments = Chunk<kRule>::kSegments;

  HW_DEVICE void add_head(const Backward& gradients, int head) {
    replay_.staged.load_keys(chunk_, tape_, head);
    for (int first = 0; first < p_.value_dim && chunk_.length > 0; first += kPassValues) {
      replay_.staged.load_values(chunk_, tape_, gradients.d_o, head, first);
      const int value = first + chunk_.warp * kQuad;
      const float4 s = chunk_.load_state(tape_, head, value);
      const float4 ds = chunk_.load_d_state(tape_, gradients.d_final_state, head, value);
      __syncthreads();  // every warp reads every token
      replay_.run(chunk_, s, ds);
    }
  }

  HW_DEVICE float total(Gradient which, int segment) const { return replay_.total(chunk_, which, segment); }

  HW_DEVICE void store(const View& view, Gradient which, float scale) const {
    for (int i = 0; i < chunk_.token_count() && chunk_.has_key(); ++i) {
      chunk_.store_key(view, i, chunk_.key_head, scale * total(which, i));
    }
  }

  HW_DEVICE void store_low_rank(const View& da, const View& db) const {
    const int head = chunk_.key_head;
    const auto fetched_a = chunk_.fetch_key(p_.a, head);
    const auto raw_b = chunk_.fetch_key(p_.b, head).floats();
    const auto raw_a = fetched_a.floats();
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i >= chunk_.token_count() || !chunk_.has_key()) break;
      const LowRank d = LowRank::gradient(p_.key_rate, raw_a[i], raw_b[i], {total(kDa, i), total(kDb, i)});
      chunk_.store_key(da, i, head, d.a);
      chunk_.store_key(db, i, head, d.b);
    }
  }

  // The gated delta rule's dg is a sum over all keys, of which this block has one slice.
  HW_DEVICE void store_dg_slice(int head) const {
    const int slices = ceil_div(p_.key_dim, kSliceKeys);
#pragma unroll 1
    for (int i = 0; i < chunk_.token_count(); ++i) {
      const float sum = sum_lanes(chunk_.has_key() ? total(kDg, i) : 0.0F);
      if (chunk_.lane == 0)
        tape_.dg_slices[chunk_.tape_row(i, head) * slices + chunk_.key / kSliceKeys] = sum;
    }
  }

  // Takes dg back through the gate. A chunk number that is not in use still writes its part of the sums.
  HW_DEVICE void store_dg(const View& dg, int head) {
    const auto fetched = chunk_.fetch_key(p_.g, head);
    const GateChannel channel = chunk_.gate_channel(head);
    const auto raw = fetched.floats();
    GateGradient sum = {};
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (i >= chunk_.token_count() || !chunk_.has_key()) break;
      const GateGradient share = channel.gradient(p_.gate.form, p_.gate.lower_bound, raw[i], total(kDg, i));
      chunk_.store_key(dg, i, head, share.raw);
      sum = {sum.raw + share.raw, sum.a_log + share.a_log};
    }
    if (tape_.gate_sums.parts > 0) store_gate_sums(head, sum);
  }

  HW_DEVICE void store_gate_sums(int head, GateGradient sum) {
    const int warp = chunk_.warp;
    auto& shares = replay_.shares[0];
    shares[0][warp][chunk_.lane] = sum.raw;
    shares[1][warp][chunk_.lane] = sum.a_log;
    __syncthreads();
    if (warp < 2 && chunk_.has_key()) {
      float part = 0.0F;
      for (int other = 0; other < kReplayWarps; ++other) part += shares[warp][other][chunk_.lane];
      float* sums = warp == 0 ? tape_.gate_sums.dt_bias : tape_.gate_sums.a_log;
      sums[(std::int64_t{chunk_.number} * p_.value_heads + head) * p_.key_dim + chunk_.key] = part;
    }
    __syncthreads();  // the next head overwrites the shares
  }

  const Problem& p_;
  const Tape& tape_;
  Replay<kRule>& replay_;
  const Chunk<kRule> chunk_;
};

template <Rule kRule>
__global__ void __launch_bounds__(kReplayThreads, 2)
    replay_chunks(const Problem problem, const Backward gradients, const Tape tape) {
  static_assert(sizeof(Replay<kRule>) <= kPortableSharedBytes);
  extern __shared__ float4 memory[];
  Worker<kRule>(problem, tape, *reinterpret_cast<Replay<kRule>*>(memory)).run(gradients);
}

}  // namespace

void differentiate(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream) {
  with_rule(problem, [&](auto rule) {
    constexpr Rule kRule = decltype(rule)::value;
    launch(replay_chunks<kRule>,
           {"the recurrence's gradients", Chunk<kRule>::blocks(problem), kReplayThreads,
            sizeof(Replay<kRule>), stream},
           problem, gradients, tape);
  });
}

}  // namespace headwater::delta::cuda::recurrent
