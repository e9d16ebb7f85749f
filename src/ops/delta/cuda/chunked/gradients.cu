// The gradients of q, k, the gate and beta, for one block of 64 tokens and one value head at a time.
//
// The two scans have left each token's error E and its gradient dV, the state S that enters the block and the
// gradient dS' of the one that leaves it. With those no triangular solve is needed, and blocks are
// independent. The four warps first share out the scores dO E^T and dV E^T (values.cuh). Then each takes 16
// key channels of every panel, alone (channels.cuh). A block with a delicate chunk does both with split
// operands.
#include "cuda/launch.h"
#include "ops/delta/cuda/chunked/channels.cuh"
#include "ops/delta/cuda/chunked/norm.cuh"
#include "ops/delta/cuda/chunked/values.cuh"

namespace headwater::delta::cuda::chunked {
namespace {

static_assert(sizeof(BlockTiles) <= kPortableSharedBytes);

HW_DEVICE void fetch_channels(ChannelTiles& tiles, const GradientParams& params, const BlockJob& job,
                              int channel) {
  fetch<kWarpSize>(tiles.q, window(params.q, job.tokens, job.key_head).from_column(channel), TokenOrder{});
  fetch<kWarpSize>(tiles.k, window(params.k, job.tokens, job.key_head).from_column(channel), TokenOrder{});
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
  prefetch<kBlockThreads>(params.q, job.tokens, job.key_head);
  prefetch<kBlockThreads>(params.k, job.tokens, job.key_head);
  prefetch<kBlockThreads>(params.g, job.tokens, job.head);
  constexpr int kPiecesPerLine = 8;
  for (int i = threadIdx.x * kPiecesPerLine; i < params.states.state_size();
       i += kBlockThreads * kPiecesPerLine) {
    prefetch_line(params.states.at(job.number, job.head, 0, 0) + i);
    prefetch_line(params.d_states.at(job.number, job.head, 0, 0) + i);
  }
}

// By one thread for each token.
HW_DEVICE void load_token_scales(BlockTiles& tiles, const GradientParams& params, const BlockJob& job) {
  const int token = threadIdx.x;
  const Problem& problem = params.problem;
  float2 scales{};
  float beta = 0.0F;
  if (token < job.tokens.length) {
    scales = params.scales.at(job.tokens.batch, job.tokens.begin + token, job.head);
    beta =
        load_float(problem.beta, problem.beta.offset(job.tokens.batch, job.tokens.begin + token, job.head));
  }
  tiles.q_scale[token] = scales.x;
  tiles.k_scale[token] = scales.y;
  tiles.beta[token] = activate_beta(beta, problem.beta_activation);
  tiles.beta_slope[token] = beta_slope(beta, problem.beta_activation);
  for (ChannelTiles& warp : tiles.warps) warp.dbeta[token] = 0.0F;
}

HW_DEVICE void write_dbeta(BlockTiles& block, const GradientParams& params, const BlockJob& job) {
  if (threadIdx.x >= job.tokens.length) return;
  const std::int64_t token = job.tokens.begin + threadIdx.x;
  float sum = 0.0F;
  for (ChannelTiles& warp : block.warps) sum += warp.dbeta[threadIdx.x];
  store_float(params.dbeta, params.dbeta.offset(job.tokens.batch, token, job.head),
              sum * block.beta_slope[threadIdx.x]);
}

template <typename T, typename Precision>
HW_DEVICE void differentiate(const Values<T, Precision>& values, BlockTiles& block,
                             const GradientParams& params, const BlockJob& job) {
  const int warp = warp_id();
  ChannelTiles& tiles = block.warps[warp];
#pragma unroll 1
  for (int panel = 0; panel * kPanel < params.problem.key_dim; ++panel) {
    const int channel = panel * kPanel + warp * kFragmentSize;
    fetch_channels(tiles, params, job, channel);
    if (panel == 0) {
      values.compute_scores(warp);
      __syncthreads();
    }

    Channels<T, Precision> channels(block, tiles);
    values.for_each_slice([&](int first, int count) {
      const auto at = [&](const Checkpoints& checkpoints) {
        return checkpoints.at(job.number, job.head, channel / kFragmentSize, first / kFragmentSize);
      };
      channels.read_states(at(params.states), at(params.d_states), params.states.key_groups * kWarpSize,
                           count);
    });
    wait_for_copies();
    __syncwarp();

    BlockGate gate(params, job, block, tiles, channel);
    channels.differentiate(gate);
    gate.write_sums();
    __syncwarp();
    write_channels(tiles, params, job, channel);
    __syncwarp();
  }
  __syncthreads();  // dbeta's shares, and the rows of dq and dk, are complete
  write_dbeta(block, params, job);
  if (params.problem.qk_l2norm) differentiate_norms<T>(params, job);
}

// Out of line, so that its shortage of registers does not reach the other blocks.
template <typename T>
__device__ __attribute__((noinline)) void differentiate_finely(const GradientParams& params, BlockJob job,
                                                               DelicateChunks delicate) {
  auto& block = shared_memory<BlockTiles>();
  differentiate(Values<T, Fine>(params, job, block, delicate), block, params, job);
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
  const int head = blockIdx.x % problem.value_heads;
  const BlockJob job{number, problem.sequences.block(number, kBlock).span, head, problem.key_head(head)};
  if (job.tokens.length == 0) return clear_gate_sums(params.gate_sums);

  // Most blocks are not delicate, so the loads for those start before it is known.
  auto& block = shared_memory<BlockTiles>();
  const Values<T, Coarse> coarse(params, job, block);
  if (coarse.resident()) coarse.fetch_slice(0);
  const int flag = DelicateChunks::request(params, job);
  prefetch_block(params, job);
  if (threadIdx.x < kBlock) {
    load_token_scales(block, params, job);
  } else {
    block.gate.fill(problem, head, ceil_div(problem.key_dim, kPanel) * kPanel, threadIdx.x - kBlock,
                    kBlockThreads - kBlock);
  }
  const DelicateChunks delicate = DelicateChunks::gather(flag);
  if (coarse.resident()) coarse.await_slice();

  delicate.any() ? differentiate_finely<T>(params, job, delicate) : differentiate(coarse, block, params, job);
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
