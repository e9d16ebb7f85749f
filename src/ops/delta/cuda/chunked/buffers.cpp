#include "ops/delta/cuda/chunked/buffers.h"

#include <cstddef>
#include <cstdint>

#include "cuda/launch.h"
#include "headwater/runtime.h"
#include "ops/delta/cuda/chunked/segments.h"
#include "ops/delta/cuda/paths.h"

namespace headwater::delta::cuda::chunked {
namespace {

using headwater::cuda::device_info;

// [batch, time, head, dim] in 16 bits, with rows of whole pieces.
TokenView take_tokens(Arena& arena, const Problem& problem, DType dtype, int heads, int dim) {
  const std::int64_t row = ceil_div(dim, 8) * 8;
  const std::int64_t token = row * heads;
  const std::int64_t batch = token * problem.sequences.tokens;
  return {{arena.take<std::uint16_t>(batch * problem.sequences.batch), dtype, {batch, token, row, 1}},
          static_cast<int>(row)};
}

Checkpoints take_checkpoints(Arena& arena, const Problem& problem) {
  Checkpoints checkpoints{.heads = problem.value_heads,
                          .key_groups = padded_key_dim(problem.key_dim) / 16,
                          .value_groups = ceil_div(problem.value_dim, kPanel) * kPanel / 16};
  checkpoints.data = arena.take<uint4>(problem.sequences.block_capacity(kBlock) * problem.value_heads *
                                       checkpoints.state_size());
  return checkpoints;
}

Remainders take_remainders(Arena& arena, const Problem& problem, int dim) {
  const std::int64_t chunks = problem.sequences.block_capacity(kBlock) * kChunksPerBlock;
  return {take_tokens(arena, problem, DType::kBFloat16, problem.value_heads, dim),
          arena.take<std::uint8_t>(chunks * problem.value_heads), problem.value_heads};
}

Summaries take_matrices(Arena& arena, const Problem& problem) {
  if (settings().batch_invariant) return {};
  const int length = choose_segment(problem, device_info(problem.device.index).multiprocessors);
  if (length == 0) return {};
  const int b_column = ceil_div(problem.value_dim, kPanel) * kPanel;
  const std::int64_t row = b_column + whole_quads(problem.key_dim);
  const std::int64_t state = row * problem.key_dim;
  const std::int64_t segment = state * problem.value_heads;
  return {.segment = length,
          .matrices = {arena.take<float>(problem.sequences.block_capacity(length) * segment),
                       DType::kFloat32,
                       {segment, state, row, 1}},
          .b_column = b_column};
}

void take_weights(Arena& arena, const Problem& problem, Summaries& summaries) {
  if (summaries.segment == 0 || summary_of(problem) != Summary::kTransposed) return;
  summaries.weights = take_tokens(arena, problem, DType::kBFloat16, problem.value_heads, problem.key_dim);
  summaries.remainders = take_remainders(arena, problem, problem.key_dim);
}

}  // namespace

Saved Saved::take(Arena& arena, const Problem& problem) {
  return {take_checkpoints(arena, problem),
          take_tokens(arena, problem, DType::kBFloat16, problem.value_heads, problem.value_dim),
          take_remainders(arena, problem, problem.value_dim)};
}

Saved Saved::at(const void* buffer, const Problem& problem) {
  Arena arena(const_cast<void*>(buffer));
  return take(arena, problem);
}

Summaries take_summaries(Arena& arena, const Problem& problem) {
  Summaries summaries = take_matrices(arena, problem);
  take_weights(arena, problem, summaries);
  return summaries;
}

Scratch::Scratch(Arena& arena, const Problem& problem, bool has_saved) {
  const Sequences& sequences = problem.sequences;
  const std::int64_t blocks = sequences.block_capacity(kBlock);
  if (!has_saved) recomputed = Saved::take(arena, problem);
  summaries = take_matrices(arena, problem);
  Arena before_the_scan = arena;  // The chain is done with the weights before the reverse scan starts.
  take_weights(before_the_scan, problem, summaries);
  d_states = take_checkpoints(arena, problem);
  remainders = take_remainders(arena, problem, problem.value_dim);
  if (before_the_scan.used() > arena.used()) arena = before_the_scan;
  if (problem.rule == Rule::kDplr) {
    d_errors = take_tokens(arena, problem, DType::kBFloat16, problem.value_heads, problem.value_dim);
  } else {
    scales = {arena.take<float2>(sequences.batch * sequences.tokens * problem.value_heads), sequences.tokens,
              problem.value_heads};
  }
  if (sums_over_groups(problem)) {
    dq = take_tokens(arena, problem, problem.q.dtype, count_parts(problem), problem.key_dim);
    dk = take_tokens(arena, problem, problem.q.dtype, count_parts(problem), problem.key_dim);
  }
  if (problem.rule == Rule::kGatedDelta) {
    shares = arena.take<TokenShare>(blocks * problem.value_heads * count_panels(problem) * kBlock);
  }
  if (problem.gate.a_log || problem.gate.dt_bias) {
    gate_sums = GateSums::take(arena, blocks, problem.value_heads, problem.gate_dim());
  }
}

std::size_t saved_bytes(const Problem& problem) {
  Arena arena;
  Saved::take(arena, problem);
  return arena.used();
}

std::size_t forward_workspace_bytes(const Problem& problem) {
  Arena arena;
  take_summaries(arena, problem);
  return arena.used();
}

std::size_t backward_workspace_bytes(const Problem& problem, bool has_saved) {
  Arena arena;
  const Scratch scratch(arena, problem, has_saved);
  return arena.used();
}

}  // namespace headwater::delta::cuda::chunked
