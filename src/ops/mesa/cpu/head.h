// One head of one sequence: where its data lies, and the activations that are fused into reading it.
#pragma once

#include <cstdint>

#include "cpu/gate.h"
#include "cpu/prefetch.h"
#include "cpu/vec.h"
#include "ops/mesa/cpu/scratch.h"
#include "ops/mesa/cpu/solver.h"

namespace headwater::mesa::cpu::HW_ISA {

using namespace headwater::cpu;
using namespace headwater::cpu::HW_ISA;

// Up to kChunk tokens, activated. All is zero past the last of them, so the rest change nothing.
struct Tokens {
  Span span;
  int count;
  Matrix k, v;
  float g[kChunk], beta[kChunk];
  float k_factors[kChunk];  // of the L2 norm
};

struct Head {
  Head(const Problem& call, const Task& place);

  Slice key_rows(const View& view, const Span& span) const {
    return token_rows(view, span, task.head, problem.key_dim);
  }
  Slice value_rows(const View& view, const Span& span) const {
    return token_rows(view, span, task.head, problem.value_dim);
  }
  // One row, with a lane per token.
  Slice scalars(const View& view, const Span& span) const {
    return token_rows(view, span, task.head, 1).transposed();
  }

  // An absent state reads as zeros, and is not written.
  void read_states(const States& views, const StatePair& states) const;
  void write_states(const StatePair& states, const States& views) const;
  void copy_states(const StatePair& from, const StatePair& to) const;
  void clear_states(const StatePair& states) const;

  // Replaces A by (A + A^T) / 2, and overwrites `spare`.
  void symmetrise(Matrix a, Matrix spare) const;

  Tokens read_tokens(const Span& span, const ForwardScratch& scratch) const;

  // Fills kChunk rows, without the scale.
  void read_queries(const Span& span, Matrix q, float* factors) const;

  // Queues the rows that the two above will read.
  void prefetch(const Span& span) const;

  // Writes the first span.length lanes, if there is a report.
  void report(const Span& span, const Progress& progress, const Forward& results) const;

  // These take the gradients of the activated values, and overwrite them on the way.
  void write_dg(const Span& span, float* dg, const View& to, HeadSums sums) const;
  void write_dbeta(const Span& span, float* dbeta, const View& to) const;

  const Problem& problem;
  Task task;
  Span sequence;
  int keys, values;  // padded
  HeadGate gate;     // takes a chunk's tokens as its channels, which all have the same dt_bias
  float lamb[kMaxHeadDim];
  mutable Prefetcher upcoming;
};

// Reads a slice into kChunk rows, with zeros below it.
void read_padded(const Slice& from, Matrix to);

}  // namespace headwater::mesa::cpu::HW_ISA
