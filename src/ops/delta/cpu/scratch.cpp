#include "ops/delta/cpu/scratch.h"

namespace headwater::delta::cpu {
namespace {

using headwater::cpu::take_matrix;

Matrix take_state(Arena& arena, const Problem& problem) {
  return take_matrix(arena, padded(problem.key_dim), problem.value_dim);
}

Chunk take_chunk(Arena& arena, const Problem& problem) {
  const int keys = problem.key_dim;
  const int values = problem.value_dim;
  return {
      .q = take_matrix(arena, kChunk, keys),
      .k = take_matrix(arena, kChunk, keys),
      .decay = take_matrix(arena, kChunk, keys),
      .v = take_matrix(arena, kChunk, values),
      .beta = problem.beta_per_channel ? take_matrix(arena, kChunk, values) : take_matrix(arena, 1, kChunk),
      .gamma = take_matrix(arena, 2, keys),
      .readers = take_matrix(arena, 2 * kChunk, keys),
      .writers = take_matrix(arena, kChunk, keys),
      .u = take_matrix(arena, kChunk, values),
      .norms = take_matrix(arena, 2, kChunk),
      .pairs = arena.take<Pair[kChunk]>(kChunk),
  };
}

}  // namespace

ForwardScratch take_forward_scratch(Arena& arena, const Problem& problem) {
  return {
      .chunk = take_chunk(arena, problem),
      .state = take_state(arena, problem),
      .reads = take_matrix(arena, 2 * kChunk, problem.value_dim),
  };
}

BackwardScratch take_backward_scratch(Arena& arena, const Problem& problem) {
  const int keys = padded(problem.key_dim);
  const int values = padded(problem.value_dim);
  BackwardScratch scratch{
      .chunks = {},
      .states = {},
      .d_state = take_state(arena, problem),
      .d_reads = take_matrix(arena, 2 * kChunk, values),
      .dv = take_matrix(arena, kChunk, values),
      .by_value = take_matrix(arena, values, 3 * kChunk),
      .by_key = take_matrix(arena, keys, 3 * kChunk),
      .d_decayed = take_matrix(arena, 3 * kChunk, keys),
      .d_pairs = take_matrix(arena, 2 * kChunk, kChunk),
      .d_gamma = take_matrix(arena, 1, keys),
      .dq = take_matrix(arena, kChunk, keys),
      .dk = take_matrix(arena, kChunk, keys),
      .dg = take_matrix(arena, kChunk, keys),
      .raw_gate = take_matrix(arena, kChunk, keys),
  };
  for (Chunk& chunk : scratch.chunks) chunk = take_chunk(arena, problem);
  for (Matrix& state : scratch.states) state = take_state(arena, problem);
  return scratch;
}

Checkpoints take_checkpoints(Arena& arena, const Problem& problem) {
  const std::int64_t states = problem.sequences.block_capacity(kSegment) * problem.value_heads;
  return {arena.take<float>(states * problem.key_dim * padded(problem.value_dim))};
}

}  // namespace headwater::delta::cpu
