// The backward pass's first kernel. Its first blocks describe the tiles, and the rest find
// delta = d_o . o - d_lse for each query and zero the sums of dq.
#include "cuda/lanes.cuh"
#include "cuda/overlap.cuh"
#include "ops/attention/cuda/hopper/backward/plan.cuh"
#include "ops/attention/cuda/hopper/backward/token_block.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"

namespace headwater::attention::cuda::hopper {
namespace {

constexpr int kFewestBlocks =
    4;  // on a multiprocessor; unbounded, ptxas saves registers by serialising loads

// Leaves d_o . o for each row. All pieces are loaded before any is used, and none behind a branch, or each
// load would wait for the one before. So a piece that lies outside is read from the edge, and then dropped.
template <typename Config>
HW_DEVICE void multiply_outputs(const BackwardParams& params, const TokenBlock& block, float* products) {
  using T = typename Config::T;
  constexpr int kPasses = Config::kQueries / kRowsAtOnce;
  constexpr int kPanels = ceil_div(Config::kValueDim, kPanelWidth);
  const int dim = params.problem.value_dim;
  const auto row_of = [](int pass) { return pass * kRowsAtOnce + static_cast<int>(threadIdx.x / kRowLanes); };
  const auto read = [&](const View& view, int pass, int panel) {
    const unsigned row = min(row_of(pass), static_cast<int>(block.span.length) - 1);
    const unsigned piece = min(panel * kRowLanes + threadIdx.x % kRowLanes, dim / Piece<T>::kSize - 1U);
    const T* first = view.at<T>(block.span.batch, block.span.begin, block.head);
    return reinterpret_cast<const Piece<T>*>(first + row * view.stride[1])[piece];
  };
  Piece<T> o[kPasses][kPanels], d_o[kPasses][kPanels];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      o[pass][panel] = read(params.gradients.o, pass, panel);
      d_o[pass][panel] = read(params.gradients.d_o, pass, panel);
    }
  }

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float sum = 0.0F;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      float more = sum;
#pragma unroll
      for (int i = 0; i < Piece<T>::kSize; ++i) more = fmaf(o[pass][panel][i], d_o[pass][panel][i], more);
      more = opaque(more);
      if (is_inside(block, dim, row_of(pass), panel)) sum = more;
    }
    sum = sum_lanes<kRowLanes>(sum);
    if (threadIdx.x % kRowLanes == 0) products[row_of(pass)] = sum;
  }
}

// Finds each query's statistics, and zeroes its sums.
template <typename Config>
HW_DEVICE void prepare_queries(const BackwardParams& params, const Scoring& scoring, unsigned index) {
  constexpr int kQueries = Config::kQueries;
  const Problem& problem = params.problem;
  const Backward& gradients = params.gradients;
  const TokenBlock block = own_block(problem.queries, problem.heads, kQueries, index);
  if (block.span.length <= 0) return;

  const int own = static_cast<int>(threadIdx.x);
  const auto read = [&](const View& view) {
    const std::int64_t token = block.span.begin + min(std::int64_t{own}, block.span.length - 1);
    return *view.at<const float>(block.span.batch, token, block.head);
  };
  const float given_lse = read(gradients.lse);
  const float given_d_lse = gradients.d_lse ? read(gradients.d_lse) : 0.0F;

  __shared__ float products[kQueries];
  multiply_outputs<Config>(params, block, products);
  const float lse = own < block.span.length ? usable_lse(given_lse) : INFINITY;
  const float d_lse = lse != INFINITY ? given_d_lse : 0.0F;

  const SumsForm form = choose_form(problem, block);
#pragma unroll
  for (int slice = 0; slice < Config::kSlices && !form.rounded(); ++slice) {
    float4* const sums = Config::slice_sums(params.blocks, index, slice);
#pragma unroll
    for (int half = 0; half < 2 * Config::kSliceFragments; ++half) {
      if (Config::is_used(slice, half / 2, form)) sums[half * kPassThreads] = {};
    }
  }

  const bool near = __syncthreads_and(static_cast<int>(lse == INFINITY || fabsf(lse) <= kNearLse)) != 0;
  const bool plain = near && scoring.plain && !problem.dropout;
  auto& statistics = reinterpret_cast<Statistics<kQueries>*>(params.blocks.statistics)[index];
  if (own < kQueries) {
    statistics.lse.at(own) = plain ? lse * kLog2E : lse;
    statistics.delta.at(own) = products[own] - d_lse;
  }
  if (own < Config::kBlocks) params.blocks.turns[std::int64_t{index} * Config::kBlocks + own] = 0;
  if (own != 0) return;
  statistics.dropout = problem.dropout
                           ? DropoutBits(problem.dropout, block.sequence * problem.heads + block.head)
                           : DropoutBits();
  statistics.slope = load_slope(problem, block.sequence, block.head);
  statistics.sums = form;
  statistics.plain = plain;
}

template <typename Config>
__global__ void __launch_bounds__(kPassThreads, kFewestBlocks)
    prepare(const __grid_constant__ BackwardParams params, const Scoring scoring, unsigned planners) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x < planners) {
    plan_tiles<Config::kQueries>(params);
  } else {
    prepare_queries<Config>(params, scoring, blockIdx.x - planners);
  }
}

}  // namespace

void launch_preparation(Width width, const BackwardParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const auto planners = ceil_div<unsigned>(params.tile_count, kPassThreads);
  instantiate(problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    using Config = BackwardConfig<T, kWidth>;
    const std::int64_t blocks = planners + query_blocks(problem, Config::kQueries);
    launch(prepare<Config>,
           {.name = "preparing attention's gradients",
            .blocks = blocks,
            .threads = kPassThreads,
            .stream = stream,
            .overlaps = true},
           params, Scoring(problem), planners);
  });
}

}  // namespace headwater::attention::cuda::hopper
