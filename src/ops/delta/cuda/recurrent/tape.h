// The backward pass of the recurrence, and what its kernels hand to one another. With D = diag(exp g):
//
//   forward:   Z = D S          r = v - Z^T k     u = beta r      S' = Z + k u^T       o = S'^T q
//   backward:  G = dS' + q do^T       du = G^T k        dv = beta du      dZ = G - k dv^T      dS = D dZ
//              dq = S' do             dk = G u - Z dv   dg = rowsum(dZ * Z)                    dbeta = du . r
//
// A column of S or dS depends on no other column, and once u and dv are known, a row depends on no other row:
//
//   1. record         walks forward, split by columns; keeps r, and S at the edges of the chunks
//   2. rewind         walks back, split by columns; keeps du, and dS at the same edges; writes dv
//   3. differentiate  replays each chunk from its edges, split by rows; writes dq, dk and dg
//   4. finish         takes dq and dk back through the norm, and writes dbeta
//
// No step is undone by dividing by its decay, and dg is no difference of running sums, so steep decay costs
// no accuracy. Every sum has one owner and a fixed order.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/gate_sums.h"
#include "ops/delta/params.h"

namespace headwater::delta::cuda::recurrent {

inline constexpr int kChunk = 64;  // tokens

struct TokenScalars {
  float q_factor;  // the norm's, or 1
  float k_factor;
  float beta;  // after its activation
};

// States at the edges between the chunks of a sequence, as [slot, head, quad of values, key].
struct Checkpoints {
  float4* data = nullptr;

  // Edges lie at least kChunk tokens apart, even in different sequences, so an edge's position gives its
  // slot.
  static std::int64_t slots(const Sequences& sequences) {
    return sequences.tokens > kChunk ? ceil_div<std::int64_t>(sequences.batch * sequences.tokens, kChunk) : 0;
  }

  // The keys of the edge just before `token`, for the quad that starts at `value`.
  HW_HOST_DEVICE float4* keys(const Problem& p, std::int64_t batch, std::int64_t token, int head,
                              int value) const {
    const std::int64_t slot = (batch * p.sequences.tokens + token) / kChunk;
    return data + ((slot * p.value_heads + head) * ceil_div(p.value_dim, 4) + value / 4) * p.key_dim;
  }
};

struct Tape {
  TokenScalars* scalars = nullptr;  // [row]
  float* r = nullptr;               // [row, value]
  float* du = nullptr;              // [row, value]
  Checkpoints states;
  Checkpoints d_states;
  View dq, dk;                          // with respect to q and k after the norm
  headwater::cuda::GateSums gate_sums;  // one part per chunk; none without a gate

  static HW_HOST_DEVICE std::int64_t row(const Problem& p, std::int64_t batch, std::int64_t token, int head) {
    return (batch * p.sequences.tokens + token) * p.value_heads + head;
  }
};

void record(const Problem& problem, const Tape& tape, cudaStream_t stream);
void rewind(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream);
void differentiate(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream);

}  // namespace headwater::delta::cuda::recurrent
