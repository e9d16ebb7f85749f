// Shares the gate's work among threads: a task is one head of one block of tokens.
#include <algorithm>

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "ops/gate/cpu/kernels.h"

namespace headwater::gate::cpu {
namespace {

using headwater::cpu::GateSums;

constexpr std::int64_t kBlockTokens = 128;

// Calls body(block number, tokens, head).
template <typename Body>
void for_each_block(const Problem& problem, std::int64_t size, Body body) {
  const std::int64_t tasks = problem.sequences.block_capacity(size) * problem.heads;
  headwater::cpu::parallel_for(tasks, [&](std::int64_t task, int /*worker*/) {
    const std::int64_t number = task / problem.heads;
    body(number, problem.sequences.block(number, size).span, static_cast<int>(task % problem.heads));
  });
}

GateSums take_sums(Arena& arena, const Problem& problem) {
  return {arena, problem.sequences.block_capacity(kBlockTokens), problem.heads, problem.dim};
}

}  // namespace

void forward(const Problem& problem, const View& out, const Execution& /*execution*/) {
  auto* const kernel = HW_DISPATCH(forward_head);
  for_each_block(problem, kBlockTokens, [&](std::int64_t /*number*/, const Span& tokens, int head) {
    kernel(problem, out, tokens, head);
  });
}

std::size_t backward_workspace_bytes(const Problem& problem) {
  Arena arena;
  take_sums(arena, problem);
  return arena.used();
}

void backward(const Problem& problem, const Backward& gradients, const Execution& execution) {
  Arena arena(execution.workspace.data);
  const GateSums sums = take_sums(arena, problem);
  auto* const kernel = HW_DISPATCH(backward_head);
  for_each_block(problem, kBlockTokens, [&](std::int64_t number, const Span& tokens, int head) {
    kernel(problem, gradients, tokens, head, sums.start(number, head));
  });
  sums.finish(gradients.d_gate);
}

void cumsum(const Problem& problem, const Cumsum& sum, const Execution& /*execution*/) {
  auto* const kernel = HW_DISPATCH(cumsum_head);
  // Both sizes are powers of two, so a block holds whole chunks.
  for_each_block(
      problem, std::max(kBlockTokens, sum.chunk_size),
      [&](std::int64_t /*number*/, const Span& tokens, int head) { kernel(problem, sum, tokens, head); });
  headwater::cpu::clear_unused_rows(problem.sequences, sum.out, problem.heads, problem.dim);
}

}  // namespace headwater::gate::cpu
