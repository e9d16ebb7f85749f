// Lays out the fast kernels' records, and launches the kernels in order.
#include "cuda/launch.h"

#include "core/workspace.h"
#include "ops/mesa/cuda/fast/params.h"

namespace headwater::mesa::cuda::fast {
namespace {

using headwater::cuda::stream_of;

constexpr int kNarrowest = 16;
constexpr int kWidest = 128;

Records take_records(Arena& arena, const Problem& problem, bool with_solved) {
  const RecordBytes bytes = record_bytes(problem);
  const auto take = [&](std::size_t size) {
    return arena.take<std::byte>(problem.sequences.block_capacity(kChunk) * problem.heads *
                                 static_cast<std::int64_t>(size));
  };
  return {take(bytes.checkpoint), take(bytes.checkpoint), with_solved ? take(bytes.solved) : nullptr};
}

std::size_t records_bytes(const Problem& problem, bool with_solved) {
  Arena arena;
  take_records(arena, problem, with_solved);
  return arena.used();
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

std::size_t saved_bytes(const Problem& problem) { return records_bytes(problem, true); }

std::size_t forward_workspace_bytes(const Problem& problem) { return records_bytes(problem, false); }

std::size_t backward_workspace_bytes(const Problem& problem, bool has_saved) {
  return (has_saved ? 1 : 2) * records_bytes(problem, true);
}

void forward(const Problem& problem, const Forward& results, int* doubtful, const States& copy_of_initial,
             const Execution& execution) {
  const bool saves = results.saved != nullptr;
  Arena arena(saves ? results.saved : execution.workspace.data);
  Params params = params_of(problem, doubtful);
  params.forward = take_records(arena, problem, saves);
  params.o = {results.o, problem.value_dim};
  params.final = results.final;
  params.copy_of_initial = copy_of_initial;
  params.steps = results.steps;
  params.residuals = results.residuals;
  launch_states(params, false, stream_of(execution));
  launch_solves(params, false, stream_of(execution));
}

void backward(const Problem& problem, const Backward& gradients, const Sums& sums, int* doubtful,
              const Execution& execution) {
  cudaStream_t stream = stream_of(execution);
  Arena arena(execution.workspace.data);
  Arena saved(const_cast<void*>(gradients.saved));
  Params params = params_of(problem, doubtful);
  params.backward = take_records(arena, problem, true);
  params.forward = take_records(gradients.saved != nullptr ? saved : arena, problem, true);
  if (gradients.saved == nullptr) {
    launch_states(params, false, stream);
    launch_solves(params, false, stream);
  } else {
    headwater::cuda::check(
        cudaMemsetAsync(doubtful, 0, problem.sequences.count * problem.heads * sizeof *doubtful, stream),
        "zeroing marks");
  }

  params.d_o = {gradients.d_o, problem.value_dim};
  params.dq = {gradients.dq, problem.key_dim};
  params.dk = {gradients.dk, problem.key_dim};
  params.dv = {gradients.dv, problem.value_dim};
  params.d_final = gradients.d_final;
  params.d_initial = gradients.d_initial;
  params.sums = sums;
  launch_solves(params, true, stream);
  launch_states(params, true, stream);
  launch_gradients(params, stream);
}

}  // namespace headwater::mesa::cuda::fast
