// Each segment's A: its weights U, transposed, times its input. See Summary.
//
// It reads both once, and is bound by that. A block makes 128 x 128 of one A, 32 x 64 to a warp, from a ring
// of chunks. If any chunk has remainders of U, a second pass adds those.
#include "cuda/launch.h"
#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

constexpr int kSide = 128;
constexpr int kKeyFragments = 2, kValueFragments = 4;  // of a warp
constexpr int kWarpsDown = kSide / (kKeyFragments * kFragmentSize);
constexpr int kThreads = kWarpsDown * kSide / (kValueFragments * kFragmentSize) * kWarpSize;
constexpr int kStages = 6;
constexpr int kStageChunks = 2;

struct Stage {
  HalfTile<kChunk, kSide> weights[kStageChunks];
  HalfTile<kStageChunks * kChunk, kSide> input;
};

template <typename T>
class Gathering {
 public:
  HW_DEVICE Gathering(int keys, int values) : has_work_(first_key_ < keys && first_value_ < values) {}

  // Of the chunks for which is_present(chunk).
  template <typename IsPresent>
  HW_DEVICE void add(const Window<std::uint16_t>& weights, const Window<std::uint16_t>& input,
                     IsPresent is_present) {
    auto& ring = pinned_shared_memory<Stage[kStages]>();
    const int steps = ceil_div(input.rows, kStageChunks * kChunk);
    int stage = 0;  // the next to be filled
    const auto start = [&](int step) {
      if (step < steps) {
        const int first = step * kStageChunks;
#pragma unroll
        for (int c = 0; c < kStageChunks; ++c) {
          auto rows = weights.known_vectors().from_row((first + c) * kChunk);
          if (rows.rows > 0 && !is_present(first + c)) rows.rows = 0;
          fetch<kThreads>(ring[stage].weights[c], rows);
        }
        fetch<kThreads>(ring[stage].input, input.from_row(first * kChunk));
      }
      commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) start(step);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();  // this step's stage is whole, and the one before is used up
      start(step + kStages - 1);
      if (has_work_) add(ring[stage]);
    }
  }

  HW_DEVICE void write(const Window<float>& to) const {
#pragma unroll
    for (int n = 0; n < kKeyFragments * kValueFragments; ++n) {
      const Fragment& sum = sums_[n / kValueFragments][n % kValueFragments];
#pragma unroll
      for (int i = 0; i < Fragment::kElements; i += 2) {
        const int key = first_key_ + n / kValueFragments * kFragmentSize + Fragment::row(i);
        const int value = first_value_ + n % kValueFragments * kFragmentSize + Fragment::column(i);
        if (key < to.rows && value < to.columns)
          *reinterpret_cast<float2*>(to.data + key * to.row_stride + value) = {sum[i], sum[i + 1]};
      }
    }
  }

 private:
  HW_DEVICE void add(const Stage& stage) {
#pragma unroll
    for (int c = 0; c < kStageChunks; ++c) {
      Left weights[kKeyFragments];
#pragma unroll
      for (int k = 0; k < kKeyFragments; ++k)
        weights[k] = load_transposed<Left>(stage.weights[c], 0, first_key_ + k * kFragmentSize);
#pragma unroll
      for (int v = 0; v < kValueFragments; ++v) {
        const Left given{load_transposed<Right>(stage.input, c * kChunk, first_value_ + v * kFragmentSize)};
#pragma unroll
        for (int k = 0; k < kKeyFragments; ++k) multiply(sums_[k][v], weights[k], Right{as_bf16<T>(given)});
      }
    }
  }

  int first_key_ = warp_id() % kWarpsDown * kKeyFragments * kFragmentSize;
  int first_value_ = warp_id() / kWarpsDown * kValueFragments * kFragmentSize;
  bool has_work_;
  Fragment sums_[kKeyFragments][kValueFragments];
};

template <typename T>
__global__ __launch_bounds__(kThreads) void gather_kernel(const __grid_constant__ ScanParams scan,
                                                          const __grid_constant__ Summaries summaries) {
  const Problem& problem = scan.problem;
  const Sequences& sequences = problem.sequences;
  const unsigned across = ceil_div(problem.value_dim, kSide),
                 tiles = across * ceil_div(problem.key_dim, kSide);
  const int key = blockIdx.x % tiles / across * kSide, value = blockIdx.x % across * kSide;
  const int head = blockIdx.x / tiles % problem.value_heads;
  const std::int64_t segment = blockIdx.x / tiles / problem.value_heads;
  const Block part = sequences.block(segment, summaries.segment);
  if (part.span.length == 0) return;

  const std::int64_t first_block = first_block_of(sequences, part);
  const auto has_remainders = [&](int chunk) {
    return summaries.remainders.present(first_block, head, chunk) != 0;
  };
  bool any = false;
  for (int chunk = threadIdx.x; chunk * kChunk < part.span.length; chunk += kThreads)
    any |= has_remainders(chunk);

  Gathering<T> gathering(problem.key_dim - key, problem.value_dim - value);
#pragma unroll 1
  for (bool low = false;; low = true) {
    gathering.add(
        window(low ? summaries.remainders.values : summaries.weights, part.span, head).from_column(key),
        window(scan.input, part.span, head).from_column(value),
        [&](int chunk) { return !low || has_remainders(chunk); });
    if (low || __syncthreads_or(any) == 0) break;  // which also frees the ring
  }
  const View& a = summaries.matrices;
  gathering.write({a.at<float>(segment, head, key, value), a.stride[2], 1, problem.key_dim - key,
                   summaries.b_column - value});
}

}  // namespace

void gather_inputs(const ScanParams& scan, const Summaries& summaries, cudaStream_t stream) {
  const Problem& problem = scan.problem;
  const int tiles = ceil_div(problem.key_dim, kSide) * ceil_div(problem.value_dim, kSide);
  launch(problem.q.dtype == DType::kBFloat16 ? gather_kernel<bf16> : gather_kernel<fp16>,
         {"the delta rule's summaries",
          problem.sequences.block_capacity(summaries.segment) * problem.value_heads * tiles, kThreads,
          kStages * sizeof(Stage), stream},
         scan, summaries);
}

}  // namespace headwater::delta::cuda::chunked
