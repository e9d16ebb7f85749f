// The gradients of q, k, the gate and beta, for one block of 64 tokens and one value head at a time.
//
// The two scans have left each token's error E and its gradient dV, the state S that enters the block and the
// gradient dS' of the one that leaves it. With those no triangular solve is needed, and blocks are
// independent. The four warps first share out the scores dO E^T and dV E^T (block.cuh). Then each takes 16
// key channels of every panel, alone (channels.cuh).
#include "cuda/launch.h"
#include "ops/delta/cuda/chunked/channels.cuh"

namespace headwater::delta::cuda::chunked {
namespace {

HW_DEVICE void fetch_channels(ChannelTiles& tiles, const GradientParams& params, const BlockJob& job,
                              int channel) {
  const int key_head = params.problem.key_head(job.head);
  fetch<kWarpSize>(tiles.q, window(params.q, job.tokens, key_head).from_column(channel), TokenOrder{});
  fetch<kWarpSize>(tiles.k, window(params.k, job.tokens, key_head).from_column(channel), TokenOrder{});
  if (params.g.view.dtype == DType::kFloat32) {
    fetch<kWarpSize>(tiles.wide_g, window<float>(params.g, job.tokens, job.head).from_column(channel),
                     TokenOrder{});
  } else {
    fetch<kWarpSize>(tiles.g, window(params.g, job.tokens, job.head).from_column(channel), TokenOrder{});
  }
}

HW_DEVICE void write_channels(const ChannelTiles& tiles, const GradientParams& params, const BlockJob& job,
                              int channel) {
  write_back(tiles.q, 0, window(params.dq, job.tokens, job.head).from_column(channel), TokenOrder{});
  write_back(tiles.k, 0, window(params.dk, job.tokens, job.head).from_column(channel), TokenOrder{});
  if (params.g.view.dtype == DType::kFloat32) {
    write_back(tiles.wide_g, 0, window<float>(params.dg, job.tokens, job.head).from_column(channel),
               TokenOrder{});
  } else {
    write_back(tiles.g, 0, window(params.dg, job.tokens, job.head).from_column(channel), TokenOrder{});
  }
}

HW_DEVICE void prefetch_block(const GradientParams& params, const BlockJob& job) {
  const int key_head = params.problem.key_head(job.head);
  prefetch<kBlockThreads>(params.q, job.tokens, key_head);
  prefetch<kBlockThreads>(params.k, job.tokens, key_head);
  prefetch<kBlockThreads>(params.g, job.tokens, job.head);
  constexpr int kPiecesPerLine = 8;
  for (int i = threadIdx.x * kPiecesPerLine; i < params.states.state_size();
       i += kBlockThreads * kPiecesPerLine) {
    prefetch_line(params.states.at(job.number, job.head, 0, 0) + i);
    prefetch_line(params.d_states.at(job.number, job.head, 0, 0) + i);
  }
}

template <typename T>
HW_DEVICE void differentiate_channels(BlockTiles& block, ChannelTiles& tiles, const GradientParams& params,
                                      const BlockJob& job, int channel) {
  Channels<T> channels(block, tiles);
  for_each_slice<T>(block, params, job, [&](int first) {
    const auto at = [&](const Checkpoints& checkpoints) {
      return checkpoints.at(job.number, job.head, channel / kFragmentSize, first / kFragmentSize);
    };
    channels.read_states(at(params.states), at(params.d_states), params.states.key_groups * kWarpSize,
                         params.problem.value_dim - first);
  });
  wait_for_copies();
  __syncwarp();

  Fragment g[kChunksPerBlock];
  BlockGate(params, job, block, tiles, channel).log_decays(g);
  channels.differentiate(g);
  BlockGate(params, job, block, tiles, channel).differentiate(g);
  __syncwarp();
  write_channels(tiles, params, job, channel);
  __syncwarp();
}

HW_DEVICE void write_dbeta(BlockTiles& block, const GradientParams& params, const BlockJob& job) {
  if (threadIdx.x >= job.tokens.length) return;
  const Problem& problem = params.problem;
  const std::int64_t token = job.tokens.begin + threadIdx.x;
  float sum = 0.0F;
  for (ChannelTiles& warp : block.warps) sum += warp.dbeta[threadIdx.x];
  const float raw = load_float(problem.beta, problem.beta.offset(job.tokens.batch, token, job.head));
  store_float(params.dbeta, params.dbeta.offset(job.tokens.batch, token, job.head),
              sum * beta_slope(raw, problem.beta_activation));
}

HW_DEVICE void clear_gate_sums(const GateSums& sums) {
  if (sums.a_log == nullptr) return;
  for (int channel = threadIdx.x; channel < sums.dim; channel += kBlockThreads) {
    const std::int64_t index = std::int64_t{blockIdx.x} * sums.dim + channel;
    sums.a_log[index] = sums.dt_bias[index] = 0.0F;
  }
}

template <typename T>
__global__ __launch_bounds__(kBlockThreads,
                             2) void gradient_kernel(const __grid_constant__ GradientParams params) {
  const Problem& problem = params.problem;
  const std::int64_t number = blockIdx.x / problem.value_heads;
  const BlockJob job{number, problem.sequences.block(number, kBlock).span,
                     static_cast<int>(blockIdx.x % problem.value_heads)};
  if (job.tokens.length == 0) return clear_gate_sums(params.gate_sums);

  auto& block = shared_memory<BlockTiles>();
  const int warp = warp_id();
  ChannelTiles& tiles = block.warps[warp];
  if (problem.value_dim <= kSlice) fetch_slice(block, params, job, 0);
  prefetch_block(params, job);
  load_token_scales(block, params, job);
  block.gate.fill(problem, job.head);
  if (problem.value_dim <= kSlice) await_slice<T>(block);

#pragma unroll 1
  for (int first = 0; first < problem.key_dim; first += kPanel) {
    fetch_channels(tiles, params, job, first + warp * kFragmentSize);
    if (first == 0) {
      compute_scores<T>(block, params, job, warp);
      __syncthreads();
    }
    differentiate_channels<T>(block, tiles, params, job, first + warp * kFragmentSize);
  }
  __syncthreads();  // dbeta's shares are complete
  write_dbeta(block, params, job);
}

}  // namespace

void block_gradients(const GradientParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  launch(problem.q.dtype == DType::kBFloat16 ? gradient_kernel<bf16> : gradient_kernel<fp16>,
         {"kda gradients", problem.sequences.block_capacity(kBlock) * problem.value_heads, kBlockThreads,
          sizeof(BlockTiles), stream},
         params);
}

}  // namespace headwater::delta::cuda::chunked
