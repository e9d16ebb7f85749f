// Describes a tensor to Hopper's copy engine (TMA), as boxes of 16 tokens by 128 bytes of one head.
#pragma once

#include <cuda.h>

#include "core/sequences.h"
#include "cuda/token_view.h"

namespace headwater::cuda {

inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxRowBytes = 128;

bool fits_tensor_map(const TokenView& tensor);

// The tensor must fit, and have from 1 to 2^31 - 1 batch rows and tokens.
CUtensorMap make_tensor_map(const TokenView& tensor, const Sequences& sequences, int heads);

}  // namespace headwater::cuda
