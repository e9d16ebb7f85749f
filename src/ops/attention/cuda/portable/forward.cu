// The forward pass, after FlashAttention-2:
//
//   s = scores(q k^T)    o += exp(s - peak) v    for each block of keys
//
// A thread block owns 64 or 128 rows of queries, and one part of the keys that they see. Each of its four
// warps keeps the output of a quarter of the rows in registers. A block's values arrive while its scores are
// computed, and the next block's keys while those weigh the values.
#include <algorithm>

#include "cuda/launch.h"
#include "headwater/runtime.h"
#include "ops/attention/cuda/paths.h"
#include "ops/attention/cuda/portable/job.cuh"
#include "ops/attention/cuda/portable/rows.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::portable {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kFewestKeysInPart = 256;  // fewer would not repay the merge

struct Params {
  Problem problem;
  Schedule schedule;
  Scoring scoring;
  TokenView q, k, v, o;
  Partials results;
  // Whether blocks of keys begin at fixed positions of the sequence, so that a row's sums are grouped in the
  // same way in any tile.
  bool anchored = false;
};

template <typename T, int kWidth>
class Attend {
 public:
  static constexpr int kStrips = kIsFp32<T> || kWidth > 128 ? 1 : 2;
  static constexpr int kWarpRows = kStrips * kFragmentSize;
  static constexpr int kRows = kWarps * kWarpRows;
  // In a block: as many as fit. Shared memory limits fp32, and registers two strips.
  static constexpr int kKeys = kIsFp32<T> ? (kWidth > 128 ? 16 : 32) : (kStrips == 2 ? 48 : 64);
  // As many as the registers allow. Narrow heads need a third, to hide their softmax.
  static constexpr int kBlocksPerMultiprocessor = !kIsFp32<T> && kWidth == 64 ? 3 : 2;

  struct Inputs {
    Matrix<T, kRows, kWidth> q;
    Matrix<T, kKeys, kWidth> k, v;
  };

  struct Shared {
    union {
      Inputs inputs;
      Outlet<kWidth> outlets[kWarps];
    };
    Job<Owns::kQueries, kWarps, kWarpRows> job;
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  HW_DEVICE Attend(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  HW_DEVICE void attend_to(const Interval& keys) {
    const auto& job = shared_.job;
    Inputs& inputs = shared_.inputs;
    gather_rows<kThreads>(inputs.q, params_.q, job.row_count,
                          [&](int row) { return job.offset(params_.q.view, row); });
    fetch_block(inputs.k, params_.k, keys);
    for (int key = keys.begin; key < keys.end; key += kKeys) {
      wait_for_copies();
      __syncthreads();  // the keys are here, and the last values are used up
      fetch_block(inputs.v, params_.v, {key, keys.end});
      const bool busy = job.meets_any(warp_, {key, key + kKeys});
      Scores scores;
      if (busy) add_dot_products(scores, inputs.q, first_row(), inputs.k, params_.k.dim);

      wait_for_copies();
      __syncthreads();  // the values are here, and the keys are used up
      if (key + kKeys < keys.end) fetch_block(inputs.k, params_.k, {key + kKeys, keys.end});
      if (!busy) continue;
      finish_scores(scores, key);
      // With one weigh() for both, the compiler puts off the rows' sums and so keeps the weights twice.
      if (params_.problem.dropout) {
        weigh(scores);
        drop_weights(scores, key);
      } else {
        weigh(scores);
      }
      add_values(scores);
    }
    __syncthreads();  // the outlets take the inputs' place
  }

  HW_DEVICE void write_results() const {
    const auto& job = shared_.job;
    const Partials& results = params_.results;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const int strip = first_row(s);
      const RowTotals totals = softmax_[s].totals(params_.scoring.unit);
      const float gain = params_.problem.dropout.gain;
      shared_.outlets[warp_].write(
          output_[s], {{totals.factor.x[0] * gain, totals.factor.x[1] * gain}}, params_.o,
          job.row_count - strip,
          [&](int row) { return job.part * results.o.stride + job.offset(params_.o.view, strip + row); });

      // Four lanes share two rows. The first two write one each.
      const int slot = lane_id() % 4;
      const int row = strip + lane_id() / 4 + 8 * slot;
      if (results.lse.first && slot < 2 && row < job.row_count) {
        const std::int64_t offset = job.part * results.lse.stride + job.offset(results.lse.first, row);
        static_cast<float*>(results.lse.first.data)[offset] = slot == 0 ? totals.lse.x[0] : totals.lse.x[1];
      }
    }
  }

 private:
  using Scores = Fragment[kStrips][kKeys / kFragmentSize];

  HW_DEVICE int first_row(int strip = 0) const { return warp_ * kWarpRows + strip * kFragmentSize; }

  HW_DEVICE void fetch_block(Matrix<T, kKeys, kWidth>& to, const TokenView& from,
                             const Interval& keys) const {
    const auto& job = shared_.job;
    fetch_tokens<kThreads>(to, from, job.extent.keys, keys, job.column_heads.begin, params_.problem.cache);
  }

  HW_DEVICE void finish_scores(Scores& scores, int key) const {
    const auto& job = shared_.job;
    if (!params_.scoring.plain) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s)
        params_.scoring.finish<kIsFp32<T>>(scores[s], job.band(first_row(s)), job.slopes(first_row(s)), key);
    }
    if (job.meets_all(warp_, {key, key + kKeys})) return;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) apply_mask(scores[s], job.band(first_row(s)), key);
  }

  HW_DEVICE void weigh(Scores& scores) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) softmax_[s].absorb_beside(output_[s], scores[s], params_.scoring.unit);
  }

  HW_DEVICE void add_values(const Scores& weights) {
    typename Operands<T>::A rounded[kStrips][kKeys / kFragmentSize];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int n = 0; n < kKeys / kFragmentSize; ++n) rounded[s][n] = Operands<T>::round(weights[s][n]);
    }
    add_weighted_rows(output_, rounded, shared_.inputs.v, params_.v.dim);
  }

  HW_DEVICE void drop_weights(Scores& weights, int key) const {
    const auto& job = shared_.job;
    const Problem& problem = params_.problem;
    const DropoutBits bits(problem.dropout, job.sequence * problem.heads + job.first_head);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) drop(weights[s], problem.dropout, bits, job.token(first_row(s)), key);
  }

  const Params& params_;
  Shared& shared_;
  const int warp_ = warp_id();
  Softmax softmax_[kStrips];
  Fragment output_[kStrips][kWidth / kFragmentSize];
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, Attend<T, kWidth>::kBlocksPerMultiprocessor)
    forward_kernel(const __grid_constant__ Params params) {
  using Kernel = Attend<T, kWidth>;
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (!shared.job.find(params.problem, params.schedule)) return;
  Kernel kernel(params, shared);
  const Interval keys = shared.job.columns.part(shared.job.part, params.schedule.parts, Kernel::kKeys);
  const int lead = params.anchored ? (shared.job.extent.dropped_keys + keys.begin) % Kernel::kKeys : 0;
  if (keys.size() > 0) kernel.attend_to({keys.begin - lead, keys.end});
  kernel.write_results();
}

}  // namespace

// Enough parts to fill the device, if there are keys for them.
int choose_splits(const Problem& problem) {
  return with_format(problem, [&]<typename T, int kWidth>() {
    using Kernel = Attend<T, kWidth>;
    const std::int64_t keys =
        std::min<std::int64_t>(problem.most_keys(), problem.mask.left + problem.mask.right + Kernel::kRows);
    std::int64_t splits = std::min<std::int64_t>(problem.splits, ceil_div<std::int64_t>(keys, Kernel::kKeys));
    if (problem.splits == 0) {
      const std::int64_t blocks =
          std::max<std::int64_t>(Schedule::of_queries(problem, Kernel::kRows, 1).blocks(), 1);
      const int room = Kernel::kBlocksPerMultiprocessor * device_info(problem.device.index).multiprocessors;
      splits = std::min(room / blocks, keys / kFewestKeysInPart);
    }
    return static_cast<int>(std::clamp<std::int64_t>(splits, 1, kMaxSplits));
  });
}

void forward(const Problem& problem, const Partials& results, cudaStream_t stream) {
  with_format(problem, [&]<typename T, int kWidth>() {
    using Kernel = Attend<T, kWidth>;
    const Params params{.problem = problem,
                        .schedule = Schedule::of_queries(problem, Kernel::kRows, results.splits),
                        .scoring = Scoring(problem),
                        .q = {problem.q, problem.key_dim},
                        .k = {problem.k, problem.key_dim},
                        .v = {problem.v, problem.value_dim},
                        .o = {results.o.first, problem.value_dim},
                        .results = results,
                        .anchored = settings().batch_invariant};
    launch(forward_kernel<T, kWidth>,
           {"attention's forward pass", params.schedule.blocks(), kThreads, sizeof(typename Kernel::Shared),
            stream},
           params);
  });
}

}  // namespace headwater::attention::cuda::portable
