// Merges partial results by their log-sum-exps:
//
//   lse = log(sum_p exp(lse_p))        o = sum_p exp(lse_p - lse) o_p
//
// A thread takes a few channels of one row. Where the parts are many, they are dealt to several lanes of a
// warp, the sharers, so that even a few rows spread over the GPU and each thread's loads fly together.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "cuda/launch.h"
#include "cuda/overlap.cuh"
#include "cuda/padding.h"
#include "cuda/token_view.h"
#include "ops/attention/cuda/merge.h"
#include "ops/attention/cuda/paths.h"

namespace headwater::attention::cuda {
namespace {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

constexpr int kThreads = 128;
constexpr int kFewestBlocks =
    4;                          // on a multiprocessor; unbounded, ptxas saves registers by serialising loads
constexpr int kShortBatch = 2;  // the parts that a thread has in flight
constexpr int kLongBatch = 8;

template <typename E, int kWidth>
struct alignas(sizeof(E) * kWidth) Channels {
  E x[kWidth];
};

HW_DEVICE float weight_of(float lse, float peak) {
  return lse == -INFINITY ? 0.0F : exp2_fast((lse - peak) * kLog2E);
}

// Weighted parts, and in the last place their weights.
template <int kWidth>
struct Total {
  float peak = -INFINITY;  // It passes over a NaN, which then spoils its own weight.
  float sums[kWidth + 1] = {};

  HW_DEVICE void raise_peak(float to) {
    const float factor = weight_of(peak, to);
#pragma unroll
    for (float& sum : sums) sum *= factor;
    peak = to;
  }
};

// The parts of one row that one thread reads.
template <typename E, int kWidth, int kBatch>
struct Share {
  const E* o;
  const float* lse;
  std::int64_t o_step;
  std::int64_t lse_step;
  int count;

  HW_DEVICE Total<kWidth> add_up() {
    Total<kWidth> total;
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      float lses[kBatch];
      Channels<E, kWidth> parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, lse = opaque(lse + lse_step)) lses[i] = i < count ? *lse : -INFINITY;
      float peak = total.peak;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, o = opaque(o + o_step)) {
        if (lses[i] != -INFINITY) parts[i] = *reinterpret_cast<const Channels<E, kWidth>*>(o);
        peak = fmaxf(peak, lses[i]);
      }
      total.raise_peak(peak);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = weight_of(lses[i], peak);
#pragma unroll
        for (int c = 0; c < kWidth; ++c)
          total.sums[c] = fmaf(weight, static_cast<float>(parts[i].x[c]), total.sums[c]);
        total.sums[kWidth] += weight;
      }
    }
    return total;
  }
};

// Over the lanes that lie `spacing` apart.
template <int kCount, typename Combine>
HW_DEVICE void across_sharers(float (&values)[kCount], int spacing, Combine combine) {
#pragma unroll 1
  for (int distance = spacing; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (float& x : values) x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
}

template <int kWidth>
HW_DEVICE void store_channels(const View& view, const float* x, float factor) {
  constexpr int kItem = kWidth == 1 ? 1 : kQuad;
#pragma unroll
  for (int first = 0; first < kWidth; first += kItem) {
    float item[kItem];
#pragma unroll
    for (int c = 0; c < kItem; ++c) item[c] = x[first + c] * factor;
    store_item(view, first, item);
  }
}

// A decoding step waits for all that follows the previous kernel, so every address is found before that ends.
// The gaps may be too: the kernel that wrote the parts lets this one start only once its own inputs are
// there.
template <typename E, int kWidth, int kBatch>
__global__ void __launch_bounds__(kThreads, kFewestBlocks)
    merge_rows(const MergeJob job, const Forward results, int sharers) {
  const Merge& parts = job.parts;
  const int spacing = kWarpSize / sharers;
  const int sharer = lane_id() / spacing;
  const std::int64_t warp = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  const std::int64_t item = warp * spacing + lane_id() % spacing;
  const std::int64_t row = item / (parts.value_dim / kWidth);
  const int channel = static_cast<int>(item % (parts.value_dim / kWidth)) * kWidth;
  const int head = static_cast<int>(row % parts.heads);
  const std::int64_t batch = row / parts.heads / parts.tokens;
  const std::int64_t token = row / parts.heads % parts.tokens;

  // Lanes with nothing to read stay for the shuffles.
  bool writes = batch < parts.batch;
  const bool used = writes && !is_padding(job.queries.sequences, job.queries.used, batch, token);
  const bool placed = used && job.placements != nullptr;
  const Placement* const placement = opaque(job.placements + row / parts.heads);
  const Slot source = placed ? Slot{} : Slot{batch, token};
  const auto share_of = [&](int count) { return (count - sharer + sharers - 1) >> (__ffs(sharers) - 1); };
  Share<E, kWidth, kBatch> share{opaque(static_cast<const E*>(parts.o.first.data) +
                                        parts.o.offset(sharer, source.batch, source.token, head, channel)),
                                 opaque(static_cast<const float*>(parts.lse.first.data) +
                                        parts.lse.offset(sharer, source.batch, source.token, head)),
                                 sharers * parts.o.stride, sharers * parts.lse.stride,
                                 opaque(used ? share_of(parts.count) : 0)};
  const View o{opaque(static_cast<std::byte*>(results.o.data) +
                      results.o.offset(batch, token, head, channel) * size_of(results.o.dtype)),
               results.o.dtype};
  float* const lse = opaque(results.lse.at<float>(batch, token, head));
  wait_for_previous_kernel();

  if (job.placements != nullptr) {
    if (placed) {
      const Placement place = *placement;
      writes = place.count != 1;
      share.o += place.token * parts.o.first.stride[1];
      share.lse += place.token * parts.lse.first.stride[1];
      share.count = writes ? share_of(place.count) : 0;
    }
    if (!__any_sync(kAllLanes, writes)) return;
  }

  Total<kWidth> total = share.add_up();
  float peak[] = {total.peak};
  across_sharers(peak, spacing, [](float a, float b) { return fmaxf(a, b); });
  total.raise_peak(peak[0]);
  across_sharers(total.sums, spacing, [](float a, float b) { return a + b; });

  if (!writes || sharer != 0) return;
  const float sum = total.sums[kWidth];
  store_channels<kWidth>(o, total.sums, sum == 0.0F ? 0.0F : reciprocal(sum));
  if (results.lse && channel == 0) *lse = total.peak + logf(sum);
}

template <typename E>
void launch_for_dtype(const MergeJob& job, const Forward& results, cudaStream_t stream) {
  constexpr int kVector = 16 / sizeof(E);
  const Merge& parts = job.parts;
  const bool vectors = TokenView(parts.o.first, parts.value_dim).vectors && parts.o.stride % kVector == 0 &&
                       has_quads(results.o, 3, parts.value_dim);
  const auto kernel = !vectors                     ? merge_rows<E, 1, kLongBatch>
                      : parts.count <= kShortBatch ? merge_rows<E, kVector, kShortBatch>
                                                   : merge_rows<E, kVector, kLongBatch>;

  // As few as leave each of them one batch.
  const auto batches = static_cast<unsigned>(ceil_div(parts.count, kLongBatch));
  const int sharers = std::min(static_cast<int>(std::bit_ceil(batches)), kWarpSize);
  const std::int64_t items =
      parts.batch * parts.tokens * parts.heads * (parts.value_dim / (vectors ? kVector : 1));
  launch(kernel,
         {.name = "merging partial results",
          .blocks = ceil_div<std::int64_t>(items * sharers, kThreads),
          .threads = kThreads,
          .stream = stream,
          .overlaps = true},
         job, results, sharers);
}

}  // namespace

void launch_merge(const MergeJob& job, const Forward& results, cudaStream_t stream) {
  const DType dtype = job.parts.o.first.dtype;
  if (dtype == DType::kFloat32) return launch_for_dtype<float>(job, results, stream);
  (dtype == DType::kBFloat16 ? launch_for_dtype<bf16> : launch_for_dtype<fp16>)(job, results, stream);
}

void merge(const Merge& parts, const Forward& results, const Execution& execution) {
  const DeviceGuard guard(parts.device.index);
  launch_merge({.parts = parts}, results, stream_of(execution));
}

void merge_splits(const Problem& problem, const Partials& partials, const Forward& results,
                  cudaStream_t stream) {
  const Sequences& queries = problem.queries.sequences;
  launch_merge({{problem.device, queries.batch, queries.tokens, problem.heads, problem.value_dim,
                 partials.splits, partials.o, partials.lse},
                problem.queries},
               results, stream);
}

}  // namespace headwater::attention::cuda
