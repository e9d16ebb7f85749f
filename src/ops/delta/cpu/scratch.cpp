#include "ops/delta/cpu/scratch.h"

#include <algorithm>

#include "cpu/parallel.h"

namespace headwater::delta::cpu {
namespace {

using headwater::cpu::take_matrix;

Matrix take_state(Arena& arena, const Problem& problem) {
  return take_matrix(arena, padded(problem.key_dim), problem.value_dim);
}

// An arena that only counts has no memory to point into.
Matrix below(Matrix matrix, int rows) { return matrix.data == nullptr ? matrix : matrix.from(rows); }

KeyRows take_key_rows(Arena& arena, const Problem& problem) {
  const int own = problem.rule == Rule::kDplr ? kChunk : 0;
  const Matrix all = take_matrix(arena, 2 * kChunk + 2 * own, problem.key_dim);
  return {all, below(all, kChunk), below(all, kChunk + own), below(all, kChunk + 2 * own)};
}

Matrix take_gate(Arena& arena, const Problem& problem) {
  return problem.rule == Rule::kGatedDelta ? take_matrix(arena, 1, kChunk)
                                           : take_matrix(arena, kChunk, problem.key_dim);
}

Chunk take_chunk(Arena& arena, const Problem& problem) {
  const int keys = problem.key_dim;
  const int values = problem.value_dim;
  const int written = written_rows(problem.rule);
  const bool one_decay = problem.rule == Rule::kGatedDelta;
  const Matrix u_and_v = take_matrix(arena, 2 * kChunk, values);
  return {
      .keys = take_key_rows(arena, problem),
      .norms = take_matrix(arena, 2, kChunk),
      .gram = one_decay ? take_matrix(arena, 2 * kChunk, kChunk) : Matrix{},
      .decay = take_gate(arena, problem),
      .between = one_decay ? take_matrix(arena, kChunk + 1, kChunk) : Matrix{},
      .gamma = take_matrix(arena, 2, keys),
      .beta = problem.beta_per_channel ? take_matrix(arena, kChunk, values) : take_matrix(arena, 1, kChunk),
      .readers = take_matrix(arena, 2 * kChunk, keys),
      .writers = take_matrix(arena, written, keys),
      .pairs = take_matrix(arena, 2 * kChunk, written),
      .u = u_and_v,
      .v = below(u_and_v, kChunk),
  };
}

}  // namespace

// The largest team whose states stay in the second-level cache, and that still leaves every processor an
// equal share of several tasks. Results do not depend on it.
int team_size(const Problem& problem) {
  constexpr int kTasksEach = 4;
  // One of a packed batch's sequences may have nearly all of its tokens.
  const std::int64_t heads = (problem.sequences.packed() ? 1 : problem.sequences.count) * problem.value_heads;
  const std::int64_t heads_each = ceil_div<std::int64_t>(heads, headwater::cpu::max_workers(heads));
  for (int size = kMaxTeam; size > 1; --size) {
    const bool fits = size * problem.key_dim * problem.value_dim <= kMaxHeadDim * kMaxHeadDim;
    const bool even = problem.value_heads % size == 0 && heads_each % size == 0;
    if (fits && even && heads_each >= kTasksEach * size) return size;
  }
  return 1;
}

ForwardScratch take_forward_scratch(Arena& arena, const Problem& problem) {
  ForwardScratch scratch{
      .chunk = take_chunk(arena, problem),
      .states = {},
      .o = take_matrix(arena, kChunk, problem.value_dim),
  };
  std::generate_n(scratch.states, team_size(problem), [&] { return take_state(arena, problem); });
  return scratch;
}

BackwardScratch take_backward_scratch(Arena& arena, const Problem& problem) {
  const int keys = padded(problem.key_dim);
  const int values = padded(problem.value_dim);
  const int written = written_rows(problem.rule);
  BackwardScratch scratch{
      .chunks = {},
      .states = {},
      .d_states = {},
      .d_reads = take_matrix(arena, 2 * kChunk, values),
      .by_value = take_matrix(arena, values, 2 * kChunk + written),
      .by_key = take_matrix(arena, keys, 2 * kChunk + written),
      .d_decayed = take_matrix(arena, 2 * kChunk + written, keys),
      .d_pairs = take_matrix(arena, 2 * kChunk, written),
      .d_gamma = take_matrix(arena, 1, keys),
      .d_keys = take_key_rows(arena, problem),
      .dv = take_matrix(arena, kChunk, values),
      .dg = take_gate(arena, problem),
      .d_beta = take_matrix(arena, 1, kChunk),
      .raw = take_matrix(arena, kChunk, keys),
  };
  for (Chunk& chunk : scratch.chunks) chunk = take_chunk(arena, problem);
  for (Matrix& state : scratch.states) state = take_state(arena, problem);
  std::generate_n(scratch.d_states, team_size(problem), [&] { return take_state(arena, problem); });
  return scratch;
}

Checkpoints take_checkpoints(Arena& arena, const Problem& problem) {
  const std::int64_t states = problem.sequences.block_capacity(kSegment) * problem.value_heads;
  return {arena.take<float>(states * problem.key_dim * padded(problem.value_dim))};
}

}  // namespace headwater::delta::cpu
