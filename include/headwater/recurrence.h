// The results of every op that carries a recurrent state, and what its backward pass starts from.
//
// Each such op has five calls: <op>_forward, <op>_backward, a workspace query for each, and <op>_saved_bytes.
// One pair of calls serves training, prefill and decoding, and picks the kernel. Sizes depend on shapes,
// dtypes, options and the device, never on addresses, strides or contents.
#pragma once

#include <optional>

#include "headwater/tensor.h"

namespace headwater {

struct RecurrenceOutputs {
  MutableTensor o;                           // v's shape and dtype
  std::optional<MutableTensor> final_state;  // fp32; may be the very same view as the initial state
  // Optional: <op>_saved_bytes() of memory for intermediates that spare the backward pass one scan. The
  // contents are private, and good only for a backward call with the same inputs, options and library.
  Buffer saved;
};

struct RecurrenceOutputGradients {
  Tensor o;
  std::optional<Tensor> final_state;  // absent counts as zeros
  Buffer saved;                       // what the forward pass filled; if empty, it is recomputed
};

}  // namespace headwater
