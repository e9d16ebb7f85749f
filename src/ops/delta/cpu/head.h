// One value head of one sequence: where its data lies, and the activations that are fused into reading it.
#pragma once

#include <cstdint>

#include "cpu/gate.h"
#include "cpu/prefetch.h"
#include "cpu/vec.h"
#include "ops/delta/cpu/scratch.h"

namespace headwater::delta::cpu::HW_ISA {

using namespace headwater::cpu;
using namespace headwater::cpu::HW_ISA;

struct Head {
  Head(const Problem& call, std::int64_t sequence_index, int value_head);

  Slice key_rows(const View& view, const Span& span) const {
    return token_rows(view, span, index, problem.key_dim);
  }
  Slice value_rows(const View& view, const Span& span) const {
    return token_rows(view, span, index, problem.value_dim);
  }
  // One row, with a lane per token.
  Slice scalars(const View& view, const Span& span) const {
    return token_rows(view, span, index, 1).transposed();
  }

  // An absent state reads as zeros, and is not written.
  void read_state(const View& view, Matrix state) const;
  void write_state(Matrix state, const View& view) const;

  // The caller's own state, if it is laid out as the kernels need; or else a matrix with no data.
  Matrix borrow_state(const View& view) const;

  // Fills the first span.length rows of q, k, v and beta, activated, and those of `decay` with the log
  // decays.
  void read_tokens(const Span& span, const Chunk& chunk) const;

  // These queue the rows that read_tokens() and write_gradients() will touch.
  void prefetch_tokens(const Span& span) const;
  void prefetch_gradients(const Span& span, const Backward& gradients) const;

  // The reverse of read_tokens(): takes gradients of the activated values, and overwrites them on the way.
  void write_gradients(const Span& span, const Chunk& chunk, const BackwardScratch& scratch, Matrix d_beta,
                       const Backward& gradients, HeadSums sums) const;

  const Problem& problem;
  std::int64_t sequence;
  int index;
  Span tokens;
  int keys, values;  // padded
  HeadGate gate;
  mutable Prefetcher upcoming;
};

HW_INLINE Vec load_beta(const Chunk& chunk, bool per_channel, int token, int col) {
  return per_channel ? load(chunk.beta[token] + col) : splat(chunk.beta(0, token));
}

}  // namespace headwater::delta::cpu::HW_ISA
