// The backward pass's last kernel, which turns fp32 sums into gradients. Its first blocks add up the shares
// of dk and dv, if there are several, and the rest write dq.
#include "cuda/overlap.cuh"
#include "ops/attention/cuda/hopper/backward/token_block.cuh"
#include "ops/attention/cuda/hopper/instantiate.cuh"

namespace headwater::attention::cuda::hopper {
namespace {

// Scales, rounds and transposes the sums of dq.
template <typename Config>
HW_DEVICE void write_dq(const BackwardParams& params, unsigned index) {
  using T = typename Config::T;
  const Problem& problem = params.problem;
  const TokenBlock block = own_block(problem.queries, problem.heads, Config::kQueries, index);
  const SumsForm form = choose_form(problem, block);
  wait_for_previous_kernel();
  if (block.span.length <= 0) return;

  __shared__ WideTile<Config::kQueries, Config::kKeyDim> rows;
#pragma unroll
  for (int slice = 0; slice < Config::kSlices; ++slice) {
    const float4* const sums = Config::slice_sums(params.blocks, index, slice);
    Left rounded[Config::kSliceFragments];
#pragma unroll
    for (int n = 0; n < Config::kSliceFragments; ++n) {
      const bool used = Config::is_used(slice, n, form);
      const float4 a = used ? sums[2 * n * kPassThreads] : float4{};
      const float4 b = used && !form.rounded() ? sums[(2 * n + 1) * kPassThreads] : float4{};
      rounded[n] = form.rounded()
                       ? std::bit_cast<Left>(a)
                       : narrow<T>(Fragment{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}} * problem.scale);
    }
#pragma unroll
    for (int n = 0; n < Config::kSliceFragments; ++n) {
      store_transposed(rounded[n], rows.panels[Config::slice_panel(slice)],
                       Config::slice_query(slice) + n * kFragmentSize, warp_id() * kFragmentSize);
    }
  }
  __syncthreads();

#pragma unroll
  for (int first = 0; first < Config::kQueries; first += kRowsAtOnce) {
    const int row = first + static_cast<int>(threadIdx.x / kRowLanes);
#pragma unroll
    for (int panel = 0; panel < ceil_div(Config::kKeyDim, kPanelWidth); ++panel) {
      if (!is_inside(block, problem.key_dim, row, panel)) continue;
      *reinterpret_cast<uint4*>(own_piece<T>(params.gradients.dq, block, row, panel)) =
          rows.panels[panel].piece(row, threadIdx.x % kRowLanes);
    }
  }
}

template <typename Config>
constexpr int kKeyPanels = ceil_div(Config::kKeyDim, kPanelWidth);

template <typename Config>
constexpr int kBothPanels = kKeyPanels<Config> + ceil_div(Config::kValueDim, kPanelWidth);

// Adds up the shares of one panel of dk or dv.
template <typename Config>
HW_DEVICE void add_shares(const BackwardParams& params, unsigned index) {
  using T = typename Config::T;
  const Problem& problem = params.problem;
  const TokenBlock block =
      own_block(problem.keys, problem.key_heads, kRowsAtOnce, index / kBothPanels<Config>);
  const auto number = static_cast<int>(index % kBothPanels<Config>);
  const bool of_keys = number < kKeyPanels<Config>;
  const int panel = of_keys ? number : number - kKeyPanels<Config>;
  const int row = static_cast<int>(threadIdx.x / kRowLanes);
  const int channel = panel * kPanelWidth + static_cast<int>(threadIdx.x % kRowLanes) * Piece<T>::kSize;
  const Parts& shares = of_keys ? params.dk : params.dv;
  const float* from = shares.first.at<float>(block.span.batch, block.span.begin + row, block.head, channel);
  Piece<T>* const to = own_piece<T>(of_keys ? params.gradients.dk : params.gradients.dv, block, row, panel);
  wait_for_previous_kernel();
  if (!is_inside(block, of_keys ? problem.key_dim : problem.value_dim, row, panel)) return;

  Fragment sum;
#pragma unroll 4
  for (int share = 0; share < params.shares.count(); ++share, from += shares.stride) {
    const PerColumn halves[] = {reinterpret_cast<const PerColumn*>(from)[0],
                                reinterpret_cast<const PerColumn*>(from)[1]};
    sum = generate([&](int i) { return sum[i] + halves[i / 4].x[i % 4]; });
  }
  *to = Piece<T>::generate([&](int i) { return sum[i]; });
}

template <typename Config>
__global__ void __launch_bounds__(kPassThreads)
    convert(const __grid_constant__ BackwardParams params, unsigned adders) {
  if (blockIdx.x < adders) {
    add_shares<Config>(params, blockIdx.x);
  } else {
    write_dq<Config>(params, blockIdx.x - adders);
  }
}

}  // namespace

void launch_conversion(Width width, const BackwardParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const std::int64_t shared_blocks =
      params.shares.count() == 1 ? 0 : problem.keys.sequences.block_capacity(kRowsAtOnce) * problem.key_heads;
  instantiate(problem.q.dtype, width, [&]<typename T, Width kWidth>() {
    using Config = BackwardConfig<T, kWidth>;
    const std::int64_t adders = shared_blocks * kBothPanels<Config>;
    launch(convert<Config>,
           {.name = "rounding attention's gradients",
            .blocks = adders + query_blocks(problem, Config::kQueries),
            .threads = kPassThreads,
            .stream = stream,
            .overlaps = true},
           params, static_cast<unsigned>(adders));
  });
}

}  // namespace headwater::attention::cuda::hopper
