// The weights exp(s_j - lse) of a forward pass that has run, negated where dropped. It serves debugging, so
// each thread simply finds one weight from the definition.
#include <cmath>
#include <cstdint>

#include "cuda/launch.h"
#include "cuda/padding.h"
#include "ops/attention/cuda/scores.cuh"

namespace headwater::attention::cuda {
namespace {

constexpr int kThreads = 256;

HW_DEVICE float score(const Problem& problem, std::int64_t sequence, const Extent& extent, int head,
                      int query, int key) {
  const View& q = problem.q;
  const View& k = problem.k;
  const std::int64_t from_q = q.offset(extent.queries.batch, extent.queries.begin + query, head);
  const std::int64_t from_k = k.offset(extent.keys.batch, extent.keys.begin + key, head / problem.group());
  float product = 0.0F;
  for (int c = 0; c < problem.key_dim; ++c) {
    product = fmaf(load_float(q, from_q + c * q.stride[3]), load_float(k, from_k + c * k.stride[3]), product);
  }
  float s = problem.scale * product;
  if (problem.softcap > 0.0F) s = problem.softcap * tanhf(s / problem.softcap);
  return s - load_slope(problem, sequence, head) * fabsf(static_cast<float>(query + extent.shift() - key));
}

HW_DEVICE float weight(const Problem& problem, const View& lse, const Slot& slot, int head,
                       std::int64_t column) {
  const std::int64_t sequence =
      find_sequence(problem.queries.sequences, problem.queries.used, slot.batch, slot.token);
  if (sequence == kNoSequence) return 0.0F;
  const Extent extent = problem.extent(sequence);
  const int query = static_cast<int>(slot.token - extent.queries.begin);
  const Interval seen = extent.keys_seen_by({query, query + 1});
  if (column < seen.begin || column >= seen.end) return 0.0F;

  const int key = static_cast<int>(column);
  const float p =
      expf(score(problem, sequence, extent, head, query, key) - *lse.at<float>(slot.batch, slot.token, head));
  if (!problem.dropout) return p;
  const DropoutBits bits(problem.dropout, sequence * problem.heads + head);
  return bits.at(query, key) < problem.dropout.threshold ? -p : p;
}

__global__ void __launch_bounds__(kThreads) find_weights(const Problem problem, const Probabilities results) {
  const Sequences& queries = problem.queries.sequences;
  const std::int64_t number = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t column = number % results.width;
  const std::int64_t row = number / results.width;
  const int head = static_cast<int>(row % problem.heads);
  const Slot slot{row / problem.heads / queries.tokens, row / problem.heads % queries.tokens};
  if (slot.batch >= queries.batch) return;
  *results.weights.at<float>(slot.batch, slot.token, head, column) =
      weight(problem, results.lse, slot, head, column);
}

}  // namespace

void probabilities(const Problem& problem, const Probabilities& results, const Execution& execution) {
  const DeviceGuard guard(problem.device.index);
  const Sequences& queries = problem.queries.sequences;
  const std::int64_t weights = queries.batch * queries.tokens * problem.heads * results.width;
  launch(find_weights,
         {"attention's probabilities", ceil_div<std::int64_t>(weights, kThreads), kThreads, 0,
          stream_of(execution)},
         problem, results);
}

}  // namespace headwater::attention::cuda
