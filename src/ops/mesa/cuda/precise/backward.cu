// The backward pass, and its two solves for each chunk of a segment:
//
//   X solves Op(X) = scale Q
//   Y solves Op(Y) = entering * (dO W^T) + ((dO V^T) * mask) K      dQ = scale Y
#include "cuda/launch.h"
#include "ops/mesa/cuda/precise/solver.cuh"

namespace headwater::mesa::cuda::precise {
namespace {

// Twice the forward pass's, since there are two sets of checkpoints.
constexpr int kChunksPerSegment = 8;

struct Scratch {
  ChunkSolver solver;
  Matrix d_o;

  Scratch(Arena& arena, const Plan& plan) : solver(arena, plan), d_o(arena, plan, 1, plan.value_tiles) {}
};

Tape take_tape(Arena& arena, const Problem& p, const Plan& plan) {
  const auto take_solution = [&] {
    return Plan::take_view(arena, p.sequences.batch, p.sequences.tokens, p.heads, p.key_dim);
  };
  return {plan.take_checkpoints(arena, p), plan.take_checkpoints(arena, p), take_solution(), take_solution()};
}

__global__ void __launch_bounds__(kThreads, kOccupancy)
    solve_backward(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                   const __grid_constant__ Backward gradients, const __grid_constant__ Tape tape,
                   const __grid_constant__ Scratch scratch) {
  const ChunkSolver& solver = scratch.solver;
  const Memory& memory = solver.memory;
  Schedule schedule;
  while (const Segment* next = schedule.next(p, plan)) {
    const Segment& segment = *next;
    solver.begin_segment(p, plan, segment, tape.checkpoints);
    for (int chunk = 0; chunk < segment.chunks(); ++chunk) {
      const auto keyed = [&](const View& view) { return segment.tokens(view, chunk, p.key_dim); };
      solver.load_chunk(p, segment, chunk);
      solver.solve(p);
      solver.solution.copy_to(keyed(tape.x));

      scratch.d_o.fill(segment.tokens(gradients.d_o, chunk, p.value_dim));
      solver.read<Form::kABt>(scratch.d_o, memory.states.key_value, memory.values, memory.keys,
                              [&](int column, const Tile& tile) { solver.residual.set(column, tile); });
      solver.solve(p);
      solver.solution.copy_to(keyed(tape.y));
      store_raw_gradient(p, keyed(p.q), p.scale, solver.solution, keyed(gradients.dq));

      if (chunk + 1 < segment.chunks()) memory.advance();
    }
  }
}

}  // namespace

// The solves and the gradients use the same scratch memory in turn.
std::size_t backward_workspace_bytes(const Problem& problem) {
  const Plan plan(problem, kChunksPerSegment, nullptr);
  Arena arena;
  take_tape(arena, problem, plan);
  const std::size_t to_differentiate = arena.used() + differentiate_scratch_bytes(plan);
  [[maybe_unused]] const Scratch scratch(arena, plan);
  return std::max(arena.used(), to_differentiate);
}

void backward(const Problem& problem, const Backward& gradients, const Sums& sums, const int* chosen,
              const Execution& execution) {
  const Plan plan(problem, kChunksPerSegment, chosen);
  Arena arena(execution.workspace.data);
  const Tape tape = take_tape(arena, problem, plan);
  const Arena after_tape = arena;
  cudaStream_t stream = stream_of(execution);

  scan(problem, plan, tape.checkpoints, stream);
  launch(solve_backward, {"MesaNet's precise backward solves", plan.blocks, kThreads, 0, stream}, problem,
         plan, gradients, tape, Scratch(arena, plan));
  rewind(problem, plan, gradients, tape, stream);
  differentiate(problem, plan, gradients, sums, tape, after_tape, stream);
}

}  // namespace headwater::mesa::cuda::precise
