// The order of the chunked path's kernels, and their arguments.
#include "cuda/launch.h"

#include <algorithm>
#include <utility>

#include "cuda/tensor_map.h"
#include "ops/delta/cuda/chunked/buffers.h"
#include "ops/delta/cuda/chunked/params.h"
#include "ops/delta/cuda/paths.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

// Calls f with the rule as a template argument.
template <typename F>
void with_rule(Rule rule, F f) {
  if (rule == Rule::kKda) return f.template operator()<Rule::kKda>();
  if (rule == Rule::kGatedDelta) return f.template operator()<Rule::kGatedDelta>();
  f.template operator()<Rule::kDplr>();
}

Operands order_operands(const Problem& problem, const View& q, const View& k, const View& a, const View& b) {
  const int dim = problem.key_dim;
  if (problem.rule == Rule::kDplr) return {{{a, dim}, {q, dim}, {b, dim}, {k, dim}}};
  return {{{k, dim}, {q, dim}}};
}

Operands operands_of(const Problem& problem) {
  return order_operands(problem, problem.q, problem.k, problem.a, problem.b);
}

ScanParams scan_of(const Problem& problem, const View& input, const View& output) {
  return {.problem = problem,
          .operands = operands_of(problem),
          .g = problem.rule == Rule::kGatedDelta ? TokenView{} : TokenView{problem.g, problem.key_dim},
          .input = {input, problem.value_dim},
          .output = {output, problem.value_dim}};
}

void launch_for_device(const ScanParams& params, cudaStream_t stream) {
  const auto fits = [](const TokenView& tensor) { return !tensor || fits_tensor_map(tensor); };
  const bool hopper = device_info(params.problem.device.index).hopper &&
                      std::all_of(params.operands.begin(), params.operands.end(), fits) && fits(params.g) &&
                      fits(params.input) && (!params.output || params.output.vectors);
  with_rule(params.problem.rule, [&]<Rule kRule>() {
    hopper ? launch_scan<kRule, true>(params, stream) : launch_scan<kRule, false>(params, stream);
  });
}

// The scan whose last states are the summaries, or their B.
ScanParams summarizing_scan(const ScanParams& scan, const Summaries& summaries) {
  ScanParams params = scan_of(scan.problem, scan.input.view, {});
  params.segment = summaries.segment;
  params.summary = summary_of(scan.problem);
  params.last_state = summaries.matrices;
  if (params.summary == Summary::kDirect) {
    params.reverse = scan.reverse;
    params.identity_column = summaries.b_column;
    return params;
  }
  params.reverse = !scan.reverse;
  params.output = summaries.weights;
  params.remainders = summaries.remainders;
  params.last_state.data = summaries.matrices.at<float>(0, 0, 0, summaries.b_column);
  std::swap(params.last_state.stride[2], params.last_state.stride[3]);
  // k comes from L2 the second time, and q might hold a NaN that must not reach the state.
  if (!params.has_queries()) params.operands[kOperandQ] = params.operands[kOperandA];
  return params;
}

void scan(ScanParams params, const Summaries& summaries, cudaStream_t stream) {
  if (summaries.segment != 0) {
    launch_for_device(summarizing_scan(params, summaries), stream);
    if (summary_of(params.problem) == Summary::kTransposed) gather_inputs(params, summaries, stream);
    chain_segments(params, summaries, stream);
    params.segment = summaries.segment;
    params.first_state = summaries.matrices;
    params.last_state = {};
  }
  launch_for_device(params, stream);
}

void scan_forward(const Problem& problem, const Forward& results, const Saved& saved,
                  const Summaries& summaries, cudaStream_t stream) {
  ScanParams params = scan_of(problem, problem.v, results.o);
  params.first_state = problem.initial_state;
  params.last_state = results.final_state;
  params.checkpoints = saved.states;
  params.errors = saved.errors;
  params.remainders = saved.remainders;
  scan(params, summaries, stream);
}

void scan_in_reverse(const Problem& problem, const Backward& gradients, const Scratch& scratch,
                     cudaStream_t stream) {
  ScanParams params = scan_of(problem, gradients.d_o, gradients.dv);
  params.reverse = true;
  params.first_state = gradients.d_final_state;
  params.last_state = gradients.d_initial_state;
  params.checkpoints = scratch.d_states;
  params.errors = scratch.d_errors;
  params.scales = scratch.scales;
  params.remainders = scratch.remainders;
  scan(params, scratch.summaries, stream);
}

}  // namespace

bool supports(const Problem& problem) {
  // Fewer key channels would be mostly padding, and too few for their rounding errors to average out.
  constexpr int kFewestKeys = 16;
  return problem.q.dtype != DType::kFloat32 && problem.key_dim >= kFewestKeys && !problem.beta_per_channel;
}

void forward(const Problem& problem, const Forward& results, const Execution& execution) {
  Arena arena(execution.workspace.data);
  scan_forward(problem, results, results.saved != nullptr ? Saved::at(results.saved, problem) : Saved{},
               take_summaries(arena, problem), stream_of(execution));
}

void backward(const Problem& problem, const Backward& gradients, const Execution& execution) {
  cudaStream_t stream = stream_of(execution);
  Arena arena(execution.workspace.data);
  const bool has_saved = gradients.saved != nullptr;
  const Scratch scratch(arena, problem, has_saved);
  const Saved saved = has_saved ? Saved::at(gradients.saved, problem) : scratch.recomputed;
  if (!has_saved) scan_forward(problem, {}, saved, scratch.summaries, stream);
  scan_in_reverse(problem, gradients, scratch, stream);

  const Operands d_operands = order_operands(problem, gradients.dq, gradients.dk, gradients.da, gradients.db);
  const GradientParams params{
      .problem = problem,
      .heads_at_once = heads_at_once(problem),
      .operands = operands_of(problem),
      .g = {problem.g, problem.gate_dim()},
      .v = {problem.v, problem.value_dim},
      .d_o = {gradients.d_o, problem.value_dim},
      .errors = saved.errors,
      .d_errors = scratch.d_errors ? scratch.d_errors : TokenView{gradients.dv, problem.value_dim},
      .error_remainders = saved.remainders,
      .d_error_remainders = scratch.remainders,
      .states = saved.states,
      .d_states = scratch.d_states,
      .scales = scratch.scales,
      .d_operands = sums_over_groups(problem) ? Operands{scratch.dk, scratch.dq} : d_operands,
      .dg = {gradients.dg, problem.gate_dim()},
      .dbeta = gradients.dbeta,
      .gate_sums = scratch.gate_sums,
      .shares = scratch.shares};
  with_rule(problem.rule, [&]<Rule kRule>() { block_gradients<kRule>(params, stream); });
  if (sums_over_groups(problem)) {
    for (const int n : {kOperandA, kOperandQ})
      sum_over_groups(problem, count_parts(problem) / problem.key_heads, params.d_operands[n], d_operands[n],
                      stream);
  }
  if (scratch.gate_sums.a_log != nullptr) {
    finish_gate_gradients(scratch.gate_sums, gradients.d_gate, stream);
  }
}

}  // namespace headwater::delta::cuda::chunked
