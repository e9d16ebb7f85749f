// The chunked path's buffers, and the order of its kernels.
#include "cuda/launch.h"

#include <limits>

#include "core/workspace.h"
#include "cuda/tensor_map.h"
#include "ops/delta/cuda/chunked/params.h"
#include "ops/delta/cuda/paths.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

// [batch, time, value head, dim] in 16 bits, with rows of whole pieces.
TokenView take_tokens(Arena& arena, const Problem& problem, DType dtype, int dim) {
  const std::int64_t row = ceil_div(dim, 8) * 8;
  const std::int64_t token = row * problem.value_heads;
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

// What the forward scan leaves for the backward pass.
struct Saved {
  Checkpoints states;
  TokenView errors;

  static Saved take(Arena& arena, const Problem& problem) {
    return {take_checkpoints(arena, problem),
            take_tokens(arena, problem, DType::kBFloat16, problem.value_dim)};
  }

  static Saved at(const void* buffer, const Problem& problem) {
    Arena arena(const_cast<void*>(buffer));
    return take(arena, problem);
  }
};

bool is_grouped(const Problem& problem) { return problem.value_heads != problem.key_heads; }

struct Scratch {
  Saved recomputed;
  Checkpoints d_states;
  TokenScales scales;
  TokenView dq, dk;  // for each value head, if several share a key head
  GateSums gate_sums;

  Scratch(Arena& arena, const Problem& problem, bool has_saved) {
    const Sequences& sequences = problem.sequences;
    if (!has_saved) recomputed = Saved::take(arena, problem);
    d_states = take_checkpoints(arena, problem);
    scales = {arena.take<float2>(sequences.batch * sequences.tokens * problem.value_heads), sequences.tokens,
              problem.value_heads};
    if (is_grouped(problem)) {
      dq = take_tokens(arena, problem, problem.q.dtype, problem.key_dim);
      dk = take_tokens(arena, problem, problem.q.dtype, problem.key_dim);
    }
    if (problem.gate.a_log || problem.gate.dt_bias) {
      gate_sums =
          GateSums::take(arena, sequences.block_capacity(kBlock), problem.value_heads, problem.key_dim);
    }
  }
};

ScanParams scan_of(const Problem& problem, const View& input, const View& output) {
  return {.problem = problem,
          .q = {problem.q, problem.key_dim},
          .k = {problem.k, problem.key_dim},
          .g = {problem.g, problem.key_dim},
          .input = {input, problem.value_dim},
          .output = {output, problem.value_dim}};
}

void scan(const ScanParams& params, cudaStream_t stream) {
  const bool hopper = device_info(params.problem.device.index).hopper &&
                      params.problem.sequences.tokens > 0 && fits_tensor_map(params.q) &&
                      fits_tensor_map(params.k) && fits_tensor_map(params.g) &&
                      fits_tensor_map(params.input) && (!params.output || params.output.vectors);
  hopper ? scan_on_hopper(params, stream) : scan_on_any_gpu(params, stream);
}

void scan_forward(const Problem& problem, const Forward& results, const Saved& saved, cudaStream_t stream) {
  ScanParams params = scan_of(problem, problem.v, results.o);
  params.first_state = problem.initial_state;
  params.last_state = results.final_state;
  params.checkpoints = saved.states;
  params.errors = saved.errors;
  scan(params, stream);
}

void scan_in_reverse(const Problem& problem, const Backward& gradients, const Scratch& scratch,
                     cudaStream_t stream) {
  ScanParams params = scan_of(problem, gradients.d_o, gradients.dv);
  params.reverse = true;
  params.first_state = gradients.d_final_state;
  params.last_state = gradients.d_initial_state;
  params.checkpoints = scratch.d_states;
  params.scales = scratch.scales;
  scan(params, stream);
}

}  // namespace

bool supports(const Problem& problem) {
  constexpr std::int64_t kMost = std::numeric_limits<int>::max() - kBlock;  // the scan counts in 32 bits
  return problem.q.dtype != DType::kFloat32 && !problem.beta_per_channel &&
         problem.sequences.tokens <= kMost && problem.sequences.count <= kMost;
}

std::size_t saved_bytes(const Problem& problem) {
  Arena arena;
  Saved::take(arena, problem);
  return arena.used();
}

std::size_t forward_workspace_bytes(const Problem& /*problem*/) { return 0; }

std::size_t backward_workspace_bytes(const Problem& problem, bool has_saved) {
  Arena arena;
  const Scratch scratch(arena, problem, has_saved);
  return arena.used();
}

void forward(const Problem& problem, const Forward& results, const Execution& execution) {
  scan_forward(problem, results, results.saved != nullptr ? Saved::at(results.saved, problem) : Saved{},
               stream_of(execution));
}

void backward(const Problem& problem, const Backward& gradients, const Execution& execution) {
  cudaStream_t stream = stream_of(execution);
  Arena arena(execution.workspace.data);
  const bool has_saved = gradients.saved != nullptr;
  const Scratch scratch(arena, problem, has_saved);
  const Saved saved = has_saved ? Saved::at(gradients.saved, problem) : scratch.recomputed;
  if (!has_saved) scan_forward(problem, {}, saved, stream);
  scan_in_reverse(problem, gradients, scratch, stream);

  const TokenView q(problem.q, problem.key_dim);
  const TokenView k(problem.k, problem.key_dim);
  const TokenView dq(gradients.dq, problem.key_dim);
  const TokenView dk(gradients.dk, problem.key_dim);
  const GradientParams params{.problem = problem,
                              .q = q,
                              .k = k,
                              .g = {problem.g, problem.key_dim},
                              .d_o = {gradients.d_o, problem.value_dim},
                              .dv = {gradients.dv, problem.value_dim},
                              .errors = saved.errors,
                              .states = saved.states,
                              .d_states = scratch.d_states,
                              .scales = scratch.scales,
                              .dq = is_grouped(problem) ? scratch.dq : dq,
                              .dk = is_grouped(problem) ? scratch.dk : dk,
                              .dg = {gradients.dg, problem.key_dim},
                              .dbeta = gradients.dbeta,
                              .gate_sums = scratch.gate_sums};
  block_gradients(params, stream);
  if (is_grouped(problem) || problem.qk_l2norm) {
    finish_key_gradients({problem, {{q, params.dq, dq}, {k, params.dk, dk}}}, stream);
  }
  if (problem.gate.a_log || problem.gate.dt_bias)
    finish_gate_gradients(scratch.gate_sums, gradients.d_gate, stream);
}

}  // namespace headwater::delta::cuda::chunked
