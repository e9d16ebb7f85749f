// Replays a staged chunk, and adds its 32 values to the gradients that are sums along a row of the state:
//
//   both   dq = S' do         dg = rowsum(dZ * Z)
//   KDA    dk = G u - Z dv
//   DPLR   dk = G v           da = S du              db = G u
//
// With u and du on the tape, each element of S and of dS is a scalar recurrence of its own. A lane takes a
// key and a warp a quad of values.
//
// dg needs Z while dS runs backward. A thread first walks the chunk forward and keeps S at the start of each
// segment. Then, last segment first, it replays the segment into registers and walks back through it.
#pragma once

#include <cstdint>

#include "ops/delta/cuda/recurrent/chunk.cuh"

namespace headwater::delta::cuda::recurrent {

enum Gradient : std::uint8_t { kDq, kDk, kDg, kDa, kDb };  // the last two are DPLR's

HW_DEVICE float4 operator*(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

// a x + y
HW_DEVICE float4 axpy(float a, float4 x, float4 y) {
  return {fmaf(a, x.x, y.x), fmaf(a, x.y, y.y), fmaf(a, x.z, y.z), fmaf(a, x.w, y.w)};
}

HW_DEVICE float dot(float4 x, float4 y) { return fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, x.x * y.x))); }

// A block's shared memory.
template <Rule kRule>
struct Replay {
  static constexpr bool kDplr = kRule == Rule::kDplr;
  static constexpr int kGradients = (kDplr ? kDb : kDg) + 1;
  static constexpr int kSegments = Chunk<kRule>::kSegments;

  Staged<kRule> staged;
  float shares[kReplayWarps][kGradients][kSegment][kSliceKeys];  // of one segment
  float totals[kGradients][Chunk<kRule>::kTokens][kSliceKeys];   // each is touched by one thread only

  HW_DEVICE float& total(const Chunk<kRule>& chunk, int which, int segment) {
    return totals[which][chunk.token(segment)][chunk.lane];
  }

  HW_DEVICE void clear(const Chunk<kRule>& chunk, int which) {
    for (int i = 0; i < kSegments; ++i) total(chunk, which, i) = 0.0F;
  }

  // From S at the chunk's start and dS at its end. Ends with a barrier, after which the staged tokens may be
  // replaced.
  HW_DEVICE void run(const Chunk<kRule>& chunk, float4 s, float4 ds) {
    // A stack whose top is starts[0]. Shifting it keeps the indices constant, and so keeps it in registers.
    float4 starts[kSegments] = {s};
    const int last = (chunk.length - 1) / kSegment;
#pragma unroll 1
    for (int segment = 0; segment < last; ++segment) {
#pragma unroll
      for (int i = kSegments - 1; i > 0; --i) starts[i] = starts[i - 1];
#pragma unroll
      for (int i = 0; i < kSegment; ++i) {
        const int t = segment * kSegment + i;
        starts[0] = write(chunk, t, staged.decay[t][chunk.lane] * starts[0]);
      }
    }

#pragma unroll 1
    for (int segment = last; segment >= 0; --segment) {
      ds = replay_segment(chunk, segment, starts[0], ds);
#pragma unroll
      for (int i = 1; i < kSegments; ++i) starts[i - 1] = starts[i];
      __syncthreads();
      add_shares(chunk, segment);
      __syncthreads();  // the next segment overwrites the shares
    }
  }

 private:
  static HW_DEVICE float4 quad(const Chunk<kRule>& chunk, const float (&values)[kPassValues]) {
    return reinterpret_cast<const float4*>(values)[chunk.warp];
  }

  // From Z to S'.
  HW_DEVICE float4 write(const Chunk<kRule>& chunk, int t, float4 z) const {
    const float k = staged.k[t][chunk.lane];
    const float4 u = quad(chunk, staged.u[t]);
    if constexpr (kDplr) {
      return axpy(staged.b[t][chunk.lane], u, axpy(k, quad(chunk, staged.v[t]), z));
    } else {
      return axpy(k, u, z);
    }
  }

  // From S at the segment's start and dS at its end, to dS at its start.
  HW_DEVICE float4 replay_segment(const Chunk<kRule>& chunk, int segment, float4 s, float4 ds) {
    const int lane = chunk.lane;
    auto& own = shares[chunk.warp];
    float4 z[kSegment];
#pragma unroll
    for (int i = 0; i < kSegment; ++i) {
      const int t = segment * kSegment + i;
      if constexpr (kDplr) own[kDa][i][lane] = dot(s, quad(chunk, staged.du[t]));
      z[i] = staged.decay[t][lane] * s;
      s = write(chunk, t, z[i]);
      own[kDq][i][lane] = dot(s, quad(chunk, staged.d_o[t]));
    }
#pragma unroll
    for (int i = kSegment - 1; i >= 0; --i) {
      const int t = segment * kSegment + i;
      const float4 du = quad(chunk, staged.du[t]);
      const float4 g = axpy(staged.q[t][lane], quad(chunk, staged.d_o[t]), ds);
      const float4 dz = kDplr ? g : axpy(-staged.k[t][lane], du, g);
      const float g_u = dot(g, quad(chunk, staged.u[t]));
      ds = staged.decay[t][lane] * dz;
      if constexpr (kDplr) {
        ds = axpy(staged.a[t][lane], du, ds);
        own[kDk][i][lane] = dot(g, quad(chunk, staged.v[t]));
        own[kDb][i][lane] = g_u;
      } else {
        own[kDk][i][lane] = g_u - dot(z[i], du);
      }
      own[kDg][i][lane] = dot(dz, z[i]);
    }
    return ds;
  }

  HW_DEVICE void add_shares(const Chunk<kRule>& chunk, int segment) {
#pragma unroll
    for (int which = 0; which < kGradients; ++which) {
      float sum = total(chunk, which, segment);
#pragma unroll
      for (int other = 0; other < kReplayWarps; ++other) sum += shares[other][which][chunk.warp][chunk.lane];
      total(chunk, which, segment) = sum;
    }
  }
};

}  // namespace headwater::delta::cuda::recurrent
