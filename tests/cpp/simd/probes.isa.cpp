#include "probes.h"

#include "cpu/gemm.h"
#include "cpu/math.h"

namespace headwater::cpu::HW_ISA {

int probe_lanes() { return kLanes; }

float probe_function(Function function, float x, int lane) {
  Vec input{};
  input[lane] = x;
  switch (function) {
    case Function::kExp:
      return exp(input)[lane];
    case Function::kExpWhole:
      return split_exp(input).whole[lane];
    case Function::kExpRest:
      return split_exp(input).rest[lane];
    case Function::kExpWeight:
      return exp_weight(input)[lane];
    case Function::kSigmoid:
      return sigmoid(input)[lane];
    case Function::kSigmoidSlope:
      return sigmoid_slope(input)[lane];
    case Function::kSoftplus:
      return softplus(input)[lane];
    case Function::kTanh:
      return tanh(input)[lane];
  }
  __builtin_unreachable();
}

void probe_sums(const float* vectors, int count, float* sums) {
  Vec x[16] = {};
  for (int i = 0; i < count; ++i, vectors += kLanes) x[i] = load(vectors);
  if (count == 1) *sums = sum(x[0]);
  if (count == 2) store_sums<2>(sums, x);
  if (count == 4) store_sums<4>(sums, x);
  if (count == 8) store_sums<8>(sums, x);
  if (count == 16) store_sums<16>(sums, x);
}

void probe_multiply(int rows, int cols, int depth, bool transposed, Matrix a, Matrix b, Matrix c,
                    const Slice& fetched) {
  Prefetcher upcoming;
  for (int i = 0; i < 100; ++i) upcoming.add(fetched);  // more than the queue holds
  if (transposed) {
    multiply({rows, cols, depth}, Transposed{a}, b, c, upcoming);
  } else {
    multiply({rows, cols, depth}, a, b, c, upcoming);
  }
}

}  // namespace headwater::cpu::HW_ISA
