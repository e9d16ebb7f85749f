// The gradients of a merge. With the weights w_p = exp(lse_p - lse) and the products a_p = d_o . o_p,
//
//   d_o_p = w_p d_o        d_lse_p = w_p (a_p - sum_r w_r a_r + d_lse)
//
// and both are zero for a part whose lse is -inf. A warp takes one row.
#include <cmath>
#include <cstdint>

#include "cuda/fetch.cuh"
#include "cuda/lanes.cuh"
#include "cuda/launch.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda {
namespace {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

constexpr int kWarps = 4;
constexpr int kLoads = 4;  // that a lane has in flight from one tensor

struct Row {
  const Merge& parts;
  const MergeBackward& gradients;
  std::int64_t batch;
  std::int64_t token;
  int head;

  HW_DEVICE float& scalar(const Parts& of, int part) const {
    return static_cast<float*>(of.first.data)[of.offset(part, batch, token, head)];
  }
  HW_DEVICE float lse(int part) const { return scalar(parts.lse, part); }

  // Writes the part's d_o_p, and returns its a_p.
  HW_DEVICE float spread(int part, bool counts, float weight) const {
    const View& d_o = gradients.d_o;
    const Parts& target = gradients.d_part_o;
    float product = 0.0F;
    for (int first = lane_id(); first < parts.value_dim; first += kLoads * kWarpSize) {
      const int own = ceil_div(parts.value_dim - first, kWarpSize);
      const Fetched<kLoads> raw_d_o(d_o, d_o.offset(batch, token, head, first), kWarpSize * d_o.stride[3],
                                    counts ? own : 0);
      const Fetched<kLoads> raw_o(parts.o.first, parts.o.offset(part, batch, token, head, first),
                                  kWarpSize * parts.o.first.stride[3], counts ? own : 0);
      const auto gradient = raw_d_o.floats();
      const auto o = raw_o.floats();
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i >= own) break;
        product = fmaf(gradient[i], o[i], product);
        store_float(target.first, target.offset(part, batch, token, head, first + i * kWarpSize),
                    weight * gradient[i]);
      }
    }
    return sum_lanes(product);
  }
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    differentiate_merge(const __grid_constant__ Merge parts,
                        const __grid_constant__ MergeBackward gradients) {
  const std::int64_t number = std::int64_t{blockIdx.x} * kWarps + warp_id();
  const Row row{parts, gradients, number / parts.heads / parts.tokens, number / parts.heads % parts.tokens,
                static_cast<int>(number % parts.heads)};
  if (row.batch >= parts.batch) return;

  float peak = -INFINITY;
  for (int part = lane_id(); part < parts.count; part += kWarpSize) peak = fmaxf(peak, row.lse(part));
  peak = max_lanes(peak);
  float sum = 0.0F;
  for (int part = lane_id(); part < parts.count; part += kWarpSize) sum += expf(row.lse(part) - peak);
  sum = sum_lanes(sum);
  const auto weight = [&](float lse) { return lse == -INFINITY ? 0.0F : expf(lse - peak) / sum; };

  // Each a_p waits in the place of d_lse_p, where the lane that wrote it picks it up.
  float mean = 0.0F;
  for (int part = 0; part < parts.count; ++part) {
    const float lse = row.lse(part);
    const float product = row.spread(part, lse != -INFINITY, weight(lse));
    mean = fmaf(weight(lse), product, mean);
    if (part % kWarpSize == lane_id()) row.scalar(gradients.d_part_lse, part) = product;
  }

  const View& d_lse = gradients.d_lse;
  const float direct = d_lse ? load_float(d_lse, d_lse.offset(row.batch, row.token, row.head)) : 0.0F;
  for (int part = lane_id(); part < parts.count; part += kWarpSize) {
    const float lse = row.lse(part);
    float& result = row.scalar(gradients.d_part_lse, part);
    result = lse == -INFINITY ? 0.0F : weight(lse) * (result - mean + direct);
  }
}

}  // namespace

void merge_backward(const Merge& parts, const MergeBackward& gradients, const Execution& execution) {
  const DeviceGuard guard(parts.device.index);
  const std::int64_t blocks = ceil_div<std::int64_t>(parts.batch * parts.tokens * parts.heads, kWarps);
  launch(differentiate_merge, {"the merge's gradients", blocks, kWarps * kWarpSize, 0, stream_of(execution)},
         parts, gradients);
}

}  // namespace headwater::attention::cuda
