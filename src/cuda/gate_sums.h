// The last step of the gate parameters' gradients, for every kernel that differentiates a gate.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/gate_params.h"
#include "core/workspace.h"

namespace headwater::cuda {

// Partial sums over tokens, each [parts, heads, dim]. A kernel writes every element of both.
struct GateSums {
  float* a_log = nullptr;
  float* dt_bias = nullptr;
  std::int64_t parts = 0;
  int heads = 0;
  int dim = 0;

  static GateSums take(Arena& arena, std::int64_t parts, int heads, int dim) {
    float* a_log = arena.take<float>(parts * heads * dim);
    return {a_log, arena.take<float>(parts * heads * dim), parts, heads, dim};
  }
};

// Adds up the parts in a fixed order, and writes the gradients that are present. It may overwrite the parts.
void finish_gate_gradients(const GateSums& sums, const GateParamGradients& gradients, cudaStream_t stream);

}  // namespace headwater::cuda
