// Where a thread of the decoding step works, and what it reads of a token.
#pragma once

#include <cstdint>

#include "ops/delta/cuda/recurrent/step_job.cuh"

namespace headwater::delta::cuda::recurrent {

using Quads = StateView::Quads;

inline constexpr int kPatchLanes = 4;  // that hold the same values

// One thread's place. Besides its patch of the state, it stages one key and finishes one value.
template <Quads kQuads>
struct Seat {
  // Neighbouring lanes follow the axis that is contiguous in memory.
  static constexpr int kKeyLaneStep = kQuads == Quads::kAlongKeys ? 1 : kWarpSize / kPatchLanes;
  static constexpr int kValueLaneStep = kQuads == Quads::kAlongKeys ? kPatchLanes : 1;

  int sequence;
  int head;
  int key;    // the first of the patch
  int value;  // likewise
  int slice_end;
  int own_value;

  HW_DEVICE explicit Seat(const StepJob& job) {
    const int slice_begin = static_cast<int>(job.slices.remainder(blockIdx.x)) * kWarpSize;
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    sequence = static_cast<int>(job.heads.quotient(job.slices.quotient(blockIdx.x)));
    head = static_cast<int>(job.heads.remainder(job.slices.quotient(blockIdx.x)));
    own_value = slice_begin + lane;
    key = static_cast<int>(threadIdx.x) - lane + lane / kKeyLaneStep % kPatchLanes * kQuad;
    value = slice_begin + lane / kValueLaneStep % (kWarpSize / kPatchLanes) * kQuad;
    slice_end = job.value_dim;
  }

  // The lane that finishes a column of the patch.
  HW_DEVICE unsigned lane_of(int column) const {
    return static_cast<unsigned>(opaque(value)) % kWarpSize + column;
  }
};

// A thread's key and value of one token. Those that do not exist are zeros.
template <typename E>
struct Given {
  E q, k, g, v;
  E first, second;  // as in StepJob
  E a_log;
};

// The same, on their way from memory.
template <Rule kRule>
struct Inputs : Given<Element> {
  // Opaque numbers keep the offsets out of registers between tokens.
  HW_DEVICE Inputs(const StepJob& job, const auto& seat, unsigned row, bool exists) {
    const unsigned head = opaque(seat.head);
    const unsigned key = thread_id();
    const unsigned value = opaque(seat.own_value);
    const unsigned key_head = kRule == Rule::kDplr ? head : job.group.quotient(head);
    const bool has_key = exists & (key < static_cast<unsigned>(job.key_dim));
    const bool has_value = exists & (value < static_cast<unsigned>(job.value_dim));
    q = job.q.fetch(row, key_head, key, has_key);
    k = job.k.fetch(row, key_head, key, has_key);
    g = job.g.fetch(row, head, key, has_key);
    v = job.v.fetch(row, head, value, has_value);
    if constexpr (kRule == Rule::kDplr) {
      first = job.first.fetch(row, head, key, has_key);
      second = job.second.fetch(row, head, key, has_key);
    } else {
      first = job.first.fetch(0, head, key, has_key & bool{job.first});
      second = job.second.fetch(row, head, value, has_value);
      a_log = job.a_log.fetch(0, head, 0, bool{job.a_log});
    }
  }

  // Waits for them. What is needed only later is made opaque, or it would keep both of its registers.
  HW_DEVICE Given<float> widen(const StepJob& job) const {
    return {job.q.widen(q),         job.k.widen(k),         job.g.widen(g),
            opaque(job.v.widen(v)), job.first.widen(first), opaque(job.second.widen(second)),
            job.a_log.widen(a_log)};
  }
};

}  // namespace headwater::delta::cuda::recurrent
