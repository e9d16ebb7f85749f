// The forward scan of one head: chunk by chunk (chunk.h), or token by token (step.h) where too few are left.
#include "cpu/copy.h"
#include "ops/delta/cpu/chunk.h"
#include "ops/delta/cpu/kernels.h"
#include "ops/delta/cpu/step.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Up to here, single steps are cheaper than one chunk that is mostly padding.
constexpr int kMaxSteps = 4;

void take_chunk(const Head& head, const Span& span, const ForwardScratch& scratch, bool with_output) {
  const Chunk& chunk = scratch.chunk;
  prepare(head, span, chunk);
  (with_output ? solve_with_output : solve)(head, chunk, scratch.state, scratch.reads);
  advance(head, chunk, scratch.state, scratch.state, chunk.writers, chunk.u, static_cast<int>(span.length));
}

void scan(const Head& head, const Forward& results, const ForwardScratch& scratch) {
  const Problem& problem = head.problem;
  const Checkpoints checkpoints{static_cast<float*>(results.saved)};
  head.read_state(problem.initial_state, scratch.state);

  for (std::int64_t index = 0; index * kChunk < head.tokens.length; ++index) {
    if (checkpoints.data != nullptr && index % kSegmentChunks == 0) {
      const Matrix saved = checkpoints.at(problem, head.sequence, head.index, index / kSegmentChunks);
      copy(scratch.state, saved, problem.key_dim, head.values);
    }
    const Span span = part(head.tokens, index, kChunk);
    head.upcoming.reset();
    head.prefetch_tokens(part(head.tokens, index + 1, kChunk));
    if (results.o) head.upcoming.add(head.value_rows(results.o, span));

    if (span.length <= kMaxSteps) {
      take_steps(head, span, scratch.state, scratch.state, scratch);
    } else {
      take_chunk(head, span, scratch, static_cast<bool>(results.o));
    }
    if (results.o) write(scratch.reads, head.value_rows(results.o, span));
  }
  head.write_state(scratch.state, results.final_state);
}

// Copying the state to scratch and back would cost as much as a decoding step. Returns false, having done
// nothing, unless this is a short call whose states can be used where they lie.
bool decode_in_place(const Head& head, const Forward& results, const ForwardScratch& scratch) {
  if (head.tokens.length == 0 || head.tokens.length > kMaxSteps || results.saved != nullptr) return false;
  const Matrix from = head.borrow_state(head.problem.initial_state);
  const Matrix to = head.borrow_state(results.final_state);
  if (from.data == nullptr || to.data == nullptr) return false;
  take_steps(head, head.tokens, from, to, scratch);
  if (results.o) write(scratch.reads, head.value_rows(results.o, head.tokens));
  return true;
}

}  // namespace

void forward_head(const Problem& problem, const Forward& results, std::int64_t sequence, int head_index,
                  const ForwardScratch& scratch) {
  const Head head(problem, sequence, head_index);
  if (!decode_in_place(head, results, scratch)) scan(head, results, scratch);
}

}  // namespace headwater::delta::cpu::HW_ISA
