// A checked gate call, and what each back end provides for it.
//
// Back ends see at least one head and one channel; there may be no tokens.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/gate_params.h"
#include "core/sequences.h"
#include "core/view.h"
#include "headwater/options.h"

namespace headwater::gate {

struct Problem {
  Device device;
  Sequences sequences;  // packed only for the cumulative sum
  int heads = 0;
  int dim = 0;
  View raw;
  GateParams gate;
};

struct Backward {
  View d_out;
  View d_raw;
  GateParamGradients d_gate;
};

struct Cumsum {
  View out;  // zeros in the rows outside all packed sequences
  std::int64_t chunk_size = 0;
  float scale = 1.0F;
  bool reverse = false;
};

namespace cpu {
void forward(const Problem& problem, const View& out, const Execution& execution);
std::size_t backward_workspace_bytes(const Problem& problem);
void backward(const Problem& problem, const Backward& gradients, const Execution& execution);
void cumsum(const Problem& problem, const Cumsum& sum, const Execution& execution);
}  // namespace cpu

namespace cuda {
void forward(const Problem& problem, const View& out, const Execution& execution);
std::size_t backward_workspace_bytes(const Problem& problem);
void backward(const Problem& problem, const Backward& gradients, const Execution& execution);
void cumsum(const Problem& problem, const Cumsum& sum, const Execution& execution);
}  // namespace cuda

}  // namespace headwater::gate
