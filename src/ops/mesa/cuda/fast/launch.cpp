// Lays out the fast kernels' records, and launches the kernels in order.
#include "cuda/launch.h"

#include "core/workspace.h"
#include "ops/mesa/cuda/fast/params.h"

namespace headwater::mesa::cuda::fast {
namespace {

using headwater::cuda::stream_of;

constexpr int kNarrowest = 16;
constexpr int kWidest = 128;
// The backward right-hand side leans towards the strong directions, and what is left of it does not.
constexpr float kBackwardTolerance = 0.25F;

enum class Solutions : std::uint8_t { kDropped, kKept };

// The solutions may lie apart, in what the forward pass saves. The states are quick to make again, and five
// times the size.
Records take_records(const Problem& problem, Arena& states, Arena& solutions, Solutions kept) {
  const RecordBytes bytes = record_bytes(problem);
  const std::int64_t count = problem.sequences.block_capacity(kChunk) * problem.heads;
  const auto take = [&](Arena& arena, std::size_t size) {
    return arena.take<std::byte>(count * static_cast<std::int64_t>(size));
  };
  return {take(states, bytes.checkpoint), take(states, bytes.checkpoint),
          kept == Solutions::kKept ? take(solutions, bytes.solved) : nullptr,
          solutions.take<Estimate>(count * kStrips)};
}

Params params_of(const Problem& problem, int* doubtful) {
  return {.problem = problem,
          .q = {problem.q, problem.key_dim},
          .k = {problem.k, problem.key_dim},
          .v = {problem.v, problem.value_dim},
          .doubtful = doubtful};
}

}  // namespace

bool supports(const Problem& problem) {
  return problem.q.dtype != DType::kFloat32 && problem.key_dim >= kNarrowest && problem.key_dim <= kWidest &&
         problem.value_dim <= kWidest;
}

std::size_t saved_bytes(const Problem& problem) {
  Arena states, saved;
  take_records(problem, states, saved, Solutions::kKept);
  return saved.used();
}

std::size_t forward_workspace_bytes(const Problem& problem) {
  Arena arena;
  take_records(problem, arena, arena, Solutions::kDropped);
  return arena.used();
}

std::size_t backward_workspace_bytes(const Problem& problem, bool has_saved) {
  Arena arena, saved;
  take_records(problem, arena, arena, Solutions::kKept);
  take_records(problem, arena, has_saved ? saved : arena, Solutions::kKept);
  return arena.used();
}

void forward(const Problem& problem, const Forward& results, int* doubtful, const States& copy_of_initial,
             const Execution& execution) {
  const bool saves = results.saved != nullptr;
  Arena arena(execution.workspace.data), saved(results.saved);
  Params params = params_of(problem, doubtful);
  params.forward =
      take_records(problem, arena, saves ? saved : arena, saves ? Solutions::kKept : Solutions::kDropped);
  params.o = {results.o, problem.value_dim};
  params.final = results.final;
  params.copy_of_initial = copy_of_initial;
  params.steps = results.steps;
  params.residuals = results.residuals;
  launch_states(params, false, stream_of(execution));
  launch_solves(params, false, stream_of(execution));
  launch_verdicts(params, false, stream_of(execution));
}

void backward(const Problem& problem, const Backward& gradients, const Sums& sums, int* doubtful,
              const Execution& execution) {
  cudaStream_t stream = stream_of(execution);
  Arena arena(execution.workspace.data);
  Arena saved(const_cast<void*>(gradients.saved));
  Params params = params_of(problem, doubtful);
  params.backward = take_records(problem, arena, arena, Solutions::kKept);
  params.forward = take_records(problem, arena, gradients.saved != nullptr ? saved : arena, Solutions::kKept);
  launch_states(params, false, stream);
  if (gradients.saved == nullptr) launch_solves(params, false, stream);

  params.d_o = {gradients.d_o, problem.value_dim};
  params.dq = {gradients.dq, problem.key_dim};
  params.dk = {gradients.dk, problem.key_dim};
  params.dv = {gradients.dv, problem.value_dim};
  params.d_final = gradients.d_final;
  params.d_initial = gradients.d_initial;
  params.sums = sums;
  params.problem.tolerance *= kBackwardTolerance;
  launch_solves(params, true, stream);
  launch_verdicts(params, true, stream);
  launch_states(params, true, stream);
  launch_gradients(params, stream);
}

}  // namespace headwater::mesa::cuda::fast
