// The end of every backward path:
//
//   dg, dbeta     = the gradients of the log decay and of beta, taken back through their activations
//   dlamb[h, key] = sum of d_lamb[block, h, key] over the blocks that hold tokens
//
// One launch does both: its first thread blocks take 32 elements of dlamb each, and the others a tile of
// rows by heads. Each tile also leaves a part of the sums for the gate's parameters.
#include <algorithm>
#include <cstdint>

#include "core/workspace.h"
#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "cuda/gate_sums.h"
#include "cuda/launch.h"
#include "cuda/padding.h"
#include "ops/mesa/cuda/paths.h"

namespace headwater::mesa::cuda {
namespace {

using namespace headwater::cuda;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

struct Plan {
  std::int64_t lamb_blocks;
  int tile_heads;
  int tile_rows;
  int tiles_across;  // the heads
  std::int64_t tiles_down;
  GateSums gate;  // a part for each tile down the rows; absent without a gate

  Plan(const Problem& p, Arena& arena)
      : lamb_blocks(ceil_div<std::int64_t>(std::int64_t{p.heads} * p.key_dim, kWarpSize)),
        tile_heads(std::min(p.heads, kWarpSize)),
        tile_rows(kThreads / tile_heads),
        tiles_across(ceil_div(p.heads, tile_heads)),
        tiles_down(ceil_div<std::int64_t>(p.sequences.batch * p.sequences.tokens, tile_rows)) {
    if (p.gate.form != GateForm::kNone) gate = GateSums::take(arena, tiles_down, p.heads, 1);
  }
};

// A lane takes one element, and the blocks of tokens are dealt out to the warps.
HW_DEVICE void sum_lamb(const Problem& p, const float* parts, const View& dlamb) {
  __shared__ float shares[kWarps][kWarpSize];
  const int warp = warp_id();
  const int lane = lane_id();
  const std::int64_t columns = std::int64_t{p.heads} * p.key_dim;
  const std::int64_t column = std::int64_t{blockIdx.x} * kWarpSize + lane;
  const std::int64_t blocks = p.sequences.block_capacity(kChunk);

  float sum = 0.0F;
  for (std::int64_t first = warp; first < blocks; first += kThreads) {
    // Finding a block is a search, so the lanes look up the warp's next 32 at once.
    const std::int64_t number = first + lane * kWarps;
    const unsigned written =
        __ballot_sync(kAllLanes, number < blocks && p.sequences.block(number, kChunk).span.length > 0);
    if (column >= columns) continue;
#pragma unroll 16
    for (int i = 0; i < kWarpSize; ++i) {
      sum += (written >> i & 1U) != 0 ? parts[(first + i * kWarps) * columns + column] : 0.0F;
    }
  }
  shares[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || column >= columns) return;

  for (int other = 1; other < kWarps; ++other) sum += shares[other][lane];
  store_float(dlamb, dlamb.offset(0, 0, column / p.key_dim, column % p.key_dim), sum);
}

// Writes one element of dg and of dbeta, and returns its share of the gate's gradients.
HW_DEVICE GateGradient finish_token(const Problem& p, const Sums& sums, const Backward& out, std::int64_t row,
                                    int head) {
  const std::int64_t batch = row / p.sequences.tokens;
  const std::int64_t token = row % p.sequences.tokens;
  if (is_padding(p.sequences, {}, batch, token)) return {};

  const float d_log_decay = sums.d_log_decay[row * p.heads + head];
  const float d_beta = sums.d_beta[row * p.heads + head];
  const Fetched<1> g(p.g, p.g.offset(batch, token, head), 0, 1);
  const Fetched<1> beta(p.beta, p.beta.offset(batch, token, head), 0, 1);

  const GateGradient gate = GateChannel::load(p.gate, head, 0)
                                .gradient(p.gate.form, p.gate.lower_bound, g.floats()[0], d_log_decay);
  store_float(out.dg, out.dg.offset(batch, token, head), gate.raw);
  store_float(out.dbeta, out.dbeta.offset(batch, token, head),
              d_beta * beta_slope(beta.floats()[0], p.beta_activation));
  return gate;
}

// A thread takes one head of one row.
HW_DEVICE void finish_tile(const Problem& p, const Plan& plan, const Sums& sums, const Backward& out,
                           int tile) {
  __shared__ GateGradient shares[kThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t part = tile / plan.tiles_across;
  const int head = tile % plan.tiles_across * plan.tile_heads + thread % plan.tile_heads;
  const int tile_row = thread / plan.tile_heads;
  const std::int64_t row = part * plan.tile_rows + tile_row;
  const bool exists =
      head < p.heads && tile_row < plan.tile_rows && row < p.sequences.batch * p.sequences.tokens;

  GateGradient sum = exists ? finish_token(p, sums, out, row, head) : GateGradient{};
  if (p.gate.form == GateForm::kNone) return;
  shares[thread] = sum;
  __syncthreads();
  if (tile_row != 0 || head >= p.heads) return;

  for (int other = 1; other < plan.tile_rows; ++other) {
    sum.raw += shares[other * plan.tile_heads + thread].raw;
    sum.a_log += shares[other * plan.tile_heads + thread].a_log;
  }
  plan.gate.dt_bias[part * p.heads + head] = sum.raw;
  plan.gate.a_log[part * p.heads + head] = sum.a_log;
}

__global__ void __launch_bounds__(kThreads)
    finish(const Problem p, const Plan plan, const Sums sums, const Backward out) {
  if (blockIdx.x < plan.lamb_blocks) {
    sum_lamb(p, sums.d_lamb, out.dlamb);
  } else {
    finish_tile(p, plan, sums, out, static_cast<int>(blockIdx.x - plan.lamb_blocks));
  }
}

}  // namespace

std::size_t finish_workspace_bytes(const Problem& problem) {
  Arena arena;
  [[maybe_unused]] const Plan plan(problem, arena);
  return arena.used();
}

void finish_backward(const Problem& problem, const Sums& sums, const Backward& gradients,
                     const Execution& execution) {
  Arena arena(execution.workspace.data);
  const Plan plan(problem, arena);
  const std::int64_t blocks = plan.lamb_blocks + plan.tiles_down * plan.tiles_across;
  launch(finish, {"MesaNet's last gradients", blocks, kThreads, 0, stream_of(execution)}, problem, plan, sums,
         gradients);
  finish_gate_gradients(plan.gate, gradients.d_gate, stream_of(execution));
}

}  // namespace headwater::mesa::cuda
