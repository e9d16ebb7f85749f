// The forward scan. Each chunk solves (A_i + diag(lamb)) x_i = scale * q_i for all its tokens at once, reads
// out o_i = C_i^T x_i, and then adds itself to the states.
#include "cpu/copy.h"
#include "ops/mesa/cpu/chunk.h"
#include "ops/mesa/cpu/kernels.h"
#include "ops/mesa/cpu/step.h"

namespace headwater::mesa::cpu::HW_ISA {
namespace {

// Saves the states that enter a segment, and returns the room for its solutions; or a matrix with no data.
Matrix start_segment(const Head& head, const Forward& results, const StatePair& states,
                     std::int64_t segment) {
  if (results.saved == nullptr) return {};
  const SavedSegment saved = Saved{static_cast<float*>(results.saved)}.at(head.problem, head.task, segment);
  head.copy_states(states, saved.entering);
  return saved.x;
}

// Leaves the solutions in scratch.solver.x.
void answer_queries(const Chunk& chunk, const Forward& results, const ForwardScratch& scratch) {
  const Head& head = chunk.head;
  const Span& span = chunk.tokens.span;
  float q_factors[kChunk];
  head.read_queries(span, scratch.q, q_factors);
  scale(scratch.q, head.problem.scale, scratch.q, kChunk, head.keys);
  transpose(scratch.q, scratch.solver.r, kChunk, head.keys);
  head.report(span, chunk.solve(scratch.states.key_key, scratch.solver, Goal::kResidual), results);
  if (!results.o) return;

  chunk.read_out(scratch.states.key_value, scratch.solver.x, scratch.o_t);
  transpose(scratch.o_t, scratch.o, head.values, kChunk);
  write(scratch.o, head.value_rows(results.o, span));
}

void scan_chunks(const Head& head, const Forward& results, const ForwardScratch& scratch) {
  head.clear_states(scratch.lost);
  Matrix saved_x{};
  for (std::int64_t index = 0; index * kChunk < head.sequence.length; ++index) {
    const int place = static_cast<int>(index % kSegmentChunks);
    if (place == 0) saved_x = start_segment(head, results, scratch.states, index / kSegmentChunks);

    const Chunk chunk(head, part(head.sequence, index, kChunk), scratch);
    head.prefetch(part(head.sequence, index + 1, kChunk));
    answer_queries(chunk, results, scratch);
    if (saved_x.data != nullptr) transpose(scratch.solver.x, saved_x.from(place * kChunk), head.keys, kChunk);
    chunk.advance(scratch.states, scratch.states, scratch);
  }
  // The two triangles round differently.
  head.symmetrise(scratch.states.key_key, scratch.lost.key_key);
}

}  // namespace

void forward_head(const Problem& problem, const Forward& results, const Task& task,
                  const ForwardScratch& scratch) {
  const Head head(problem, task);
  head.read_states(problem.initial, scratch.states);
  if (head.sequence.length > kMostSingleTokens) {
    scan_chunks(head, results, scratch);
  } else if (head.sequence.length > 0) {
    step_through(head, results, scratch, start_segment(head, results, scratch.states, 0));
  }
  head.write_states(scratch.states, results.final);
}

}  // namespace headwater::mesa::cpu::HW_ISA
