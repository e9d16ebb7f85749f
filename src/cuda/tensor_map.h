// Describes a tensor to Hopper's copy engine (TMA), as boxes of some tokens by 128 bytes.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/sequences.h"
#include "cuda/token_view.h"

namespace headwater::cuda {

inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxRowBytes = 128;

bool fits_tensor_map(const TokenView& tensor);

// For boxes of kBoxTokens tokens of one head. The tensor must fit, and have from 1 to 2^31 - 1 batch rows and
// tokens.
CUtensorMap make_tensor_map(const TokenView& tensor, const Sequences& sequences, int heads);

// Boxes that may be cut short at any token, so that nothing past a sequence's end is read.
//
// Time has two axes with the same stride: a row within a box, and the token at which the box ends. The map
// starts one box early. A box that starts at row `tokens - count` then leaves the first axis after `count`
// rows, and the copy engine fills in zeros.
struct RaggedMap {
  CUtensorMap map;
  int tokens = 0;  // in a box, whose rows are ordered by token and then by head
  int heads = 0;
};

// For a 16-bit tensor that fits, with `shape` of batch rows, tokens and heads, and boxes of at most 256 rows.
RaggedMap make_ragged_map(const TokenView& tensor, const std::array<std::int64_t, 3>& shape, int box_tokens,
                          int box_heads = 1);

}  // namespace headwater::cuda
