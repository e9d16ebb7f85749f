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
constexpr int kShortBatch = 2;  // the parts that a thread has in flight
constexpr int kLongBatch = 8;

template <typename E, int kWidth>
struct alignas(sizeof(E) * kWidth) Channels {
  E x[kWidth];
};

// The parts of one row that one thread reads.
template <typename E, int kWidth, int kBatch>
struct Share {
  const Channels<E, kWidth>* o;
  const float* lse;
  std::int64_t o_step;
  std::int64_t lse_step;
  int count;

  HW_DEVICE void load_lses(int first, float (&lses)[kBatch]) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) lses[i] = first + i < count ? lse[(first + i) * lse_step] : -INFINITY;
  }

  // It passes over a NaN, which then spoils its own weight.
  HW_DEVICE float peak() const {
    float peak = -INFINITY;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      float lses[kBatch];
      load_lses(first, lses);
#pragma unroll
      for (const float x : lses) peak = fmaxf(peak, x);
    }
    return peak;
  }

  // Adds the weighted parts to `total`, and returns the sum of the weights.
  HW_DEVICE float add_up(float peak, float (&total)[kWidth]) const {
    float sum = 0.0F;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      float lses[kBatch];
      load_lses(first, lses);
      Channels<E, kWidth> parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (lses[i] != -INFINITY) parts[i] = o[(first + i) * o_step];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = lses[i] == -INFINITY ? 0.0F : exp2_fast((lses[i] - peak) * kLog2E);
        sum += weight;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) total[c] = fmaf(weight, static_cast<float>(parts[i].x[c]), total[c]);
      }
    }
    return sum;
  }
};

// Over the lanes that lie `spacing` apart.
template <typename Combine>
HW_DEVICE float across_sharers(float x, int spacing, Combine combine) {
#pragma unroll 1
  for (int distance = spacing; distance < kWarpSize; distance *= 2)
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

template <int kWidth>
HW_DEVICE void store_channels(const View& view, std::int64_t offset, const float (&x)[kWidth], float factor) {
  constexpr int kItem = kWidth == 1 ? 1 : kQuad;
#pragma unroll
  for (int first = 0; first < kWidth; first += kItem) {
    float item[kItem];
#pragma unroll
    for (int c = 0; c < kItem; ++c) item[c] = x[first + c] * factor;
    store_item(view, offset + first, item);
  }
}

template <typename E, int kWidth, int kBatch>
__global__ void __launch_bounds__(kThreads)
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
  wait_for_previous_kernel();

  // Lanes with nothing to read stay for the shuffles.
  const bool exists = batch < parts.batch;
  const bool used = exists && !is_padding(job.queries.sequences, job.queries.used, batch, token);
  const bool placed = used && job.placements != nullptr;
  const Placement place =
      placed ? job.placements[row / parts.heads] : Placement{token, used ? parts.count : 0};
  const bool writes = exists && !(placed && place.count == 1);
  if (!__any_sync(kAllLanes, writes)) return;

  const std::int64_t source = placed ? 0 : batch;
  const Share<E, kWidth, kBatch> share{
      reinterpret_cast<const Channels<E, kWidth>*>(
          static_cast<const E*>(parts.o.first.data) +
          parts.o.offset(sharer, source, place.token, head, channel)),
      static_cast<const float*>(parts.lse.first.data) + parts.lse.offset(sharer, source, place.token, head),
      sharers * parts.o.stride / kWidth, sharers * parts.lse.stride,
      writes ? ceil_div(place.count - sharer, sharers) : 0};

  const auto add = [](float a, float b) { return a + b; };
  const float peak = across_sharers(share.peak(), spacing, [](float a, float b) { return fmaxf(a, b); });
  float total[kWidth] = {};
  const float sum = across_sharers(share.add_up(peak, total), spacing, add);
#pragma unroll
  for (float& x : total) x = across_sharers(x, spacing, add);

  if (!writes || sharer != 0) return;
  store_channels(results.o, results.o.offset(batch, token, head, channel), total,
                 sum == 0.0F ? 0.0F : reciprocal(sum));
  if (results.lse && channel == 0) *results.lse.at<float>(batch, token, head) = peak + logf(sum);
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
