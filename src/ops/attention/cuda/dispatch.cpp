// Picks the algorithm for an attention call on a GPU, and does what the algorithms have in common.
//
// The choice depends on strides and addresses, which a size query does not know. So a query answers for every
// algorithm that the shapes allow.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/workspace.h"
#include "cuda/launch.h"
#include "cuda/padding.h"
#include "headwater/runtime.h"
#include "ops/attention/cuda/paths.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda {
namespace {

using headwater::cuda::DeviceGuard;
using headwater::cuda::fill_padding;
using headwater::cuda::stream_of;
using Result = headwater::cuda::PaddedResults::Result;

bool may_use_hopper(const Problem& problem) {
  return settings().cuda_path == CudaPath::kAuto && hopper::supports(problem);
}

bool may_use_hopper_forward(const Problem& problem) {
  return may_use_hopper(problem) && (!settings().batch_invariant || hopper::keeps_rows_apart(problem));
}

bool may_use_light(const Problem& problem) {
  return may_use_hopper(problem) && !settings().batch_invariant && hopper::light::suits(problem);
}

// For batch invariance one kernel takes every call, since a single query may end a longer prefill.
bool may_decode(const Problem& problem) {
  return settings().cuda_path != CudaPath::kRecurrent && !settings().batch_invariant &&
         decode::suits(problem);
}

bool may_use_hopper_backward(const Problem& problem) {
  return may_use_hopper(problem) && (settings().batch_invariant || hopper::suits_backward(problem));
}

enum class Tiled : std::uint8_t { kLight, kPersistent, kPortable };

int choose_splits(const Problem& problem, Tiled kernel) {
  if (settings().batch_invariant) return 1;
  if (kernel == Tiled::kLight) return hopper::light::choose_splits(problem);
  return kernel == Tiled::kPersistent ? hopper::choose_splits(problem) : portable::choose_splits(problem);
}

// Where a tiled kernel writes, and the rest of its workspace.
struct ForwardPlan {
  Partials partials;
  Buffer workspace;
};

ForwardPlan plan_forward(const Problem& problem, const Forward& results, Tiled kernel, Arena& arena) {
  const int splits = choose_splits(problem, kernel);
  const std::size_t bytes = kernel == Tiled::kPersistent ? hopper::forward_workspace_bytes() : 0;
  const Buffer workspace{arena.take<std::byte>(static_cast<std::int64_t>(bytes)), bytes};
  if (splits == 1) return {{1, {results.o}, {results.lse}}, workspace};
  const auto parts = [&](int dim) {
    return take_parts(arena, splits, problem.queries.sequences, problem.heads, dim);
  };
  return {{splits, parts(problem.value_dim), parts(1)}, workspace};
}

void forward_in_tiles(const Problem& problem, const Forward& results, Tiled kernel,
                      const Execution& execution) {
  cudaStream_t stream = stream_of(execution);
  Arena arena(execution.workspace.data);
  const auto [partials, workspace] = plan_forward(problem, results, kernel, arena);
  if (partials.splits == 1) clear_gaps(problem, results, stream);
  if (kernel == Tiled::kLight) {
    hopper::light::forward(problem, partials, stream);
  } else if (kernel == Tiled::kPersistent) {
    hopper::forward(problem, partials, {workspace, execution.stream});
  } else {
    portable::forward(problem, partials, stream);
  }
  if (partials.splits > 1) merge_splits(problem, partials, results, stream);
}

void clear_gaps(const Problem& problem, const Backward& gradients, cudaStream_t stream) {
  const Result dq{gradients.dq, problem.heads, problem.key_dim};
  const Result dk{gradients.dk, problem.key_heads, problem.key_dim};
  const Result dv{gradients.dv, problem.key_heads, problem.value_dim};
  fill_padding(problem.queries.sequences, problem.queries.used, {{dq}}, stream);
  fill_padding(problem.keys.sequences, problem.keys.used, {{dk, dv}}, stream);
}

}  // namespace

void clear_gaps(const Problem& problem, const Forward& results, cudaStream_t stream) {
  const Result o{results.o, problem.heads, problem.value_dim};
  const Result lse{results.lse, problem.heads, 1, -INFINITY};
  fill_padding(problem.queries.sequences, problem.queries.used, {{o, lse}}, stream);
}

Parts take_parts(Arena& arena, int count, const Sequences& sequences, int heads, int dim) {
  const std::int64_t token = std::int64_t{heads} * dim;
  const std::int64_t part = sequences.batch * sequences.tokens * token;
  return {{arena.take<float>(count * part), DType::kFloat32, {sequences.tokens * token, token, dim, 1}},
          part};
}

std::size_t forward_workspace_bytes(const Problem& problem) {
  const auto tiled = [&](Tiled kernel) {
    Arena arena;
    plan_forward(problem, {}, kernel, arena);
    return arena.used();
  };
  return std::max({tiled(Tiled::kPortable), may_use_light(problem) ? tiled(Tiled::kLight) : 0,
                   may_use_hopper_forward(problem) ? tiled(Tiled::kPersistent) : 0,
                   may_decode(problem) ? decode::workspace_bytes(problem) : 0});
}

std::size_t backward_workspace_bytes(const Problem& problem) {
  return std::max(portable::backward_workspace_bytes(problem),
                  may_use_hopper_backward(problem) ? hopper::backward_workspace_bytes(problem) : 0);
}

void forward(const Problem& problem, const Forward& results, const Execution& execution) {
  const DeviceGuard guard(problem.device.index);
  const bool on_hopper = may_use_hopper_forward(problem) && hopper::accepts(problem, results);
  if (on_hopper && may_use_light(problem)) {
    forward_in_tiles(problem, results, Tiled::kLight, execution);
  } else if (may_decode(problem) && decode::accepts(problem)) {
    decode::forward(problem, results, execution);
  } else {
    forward_in_tiles(problem, results, on_hopper ? Tiled::kPersistent : Tiled::kPortable, execution);
  }
}

void backward(const Problem& problem, const Backward& gradients, const Execution& execution) {
  const DeviceGuard guard(problem.device.index);
  clear_gaps(problem, gradients, stream_of(execution));
  const bool on_hopper = may_use_hopper_backward(problem) && hopper::accepts(problem, gradients);
  (on_hopper ? hopper::backward : portable::backward)(problem, gradients, execution);
}

}  // namespace headwater::attention::cuda
