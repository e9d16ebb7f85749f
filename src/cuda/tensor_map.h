// Describes a tensor to Hopper's copy engine (TMA), as boxes of some tokens by 128 bytes.
#pragma once

#include <cuda.h>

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
// Time has two axes. The first has kRaggedRows rows, and a box of `count` tokens starts that many before its
// end, so the copy engine fills the rest with zeros. The second says where in the batch the box ends. A third
// axis takes the kRaggedRows tokens off again, by wrapping round 2^64: the map cannot simply start that much
// earlier, since it faults unless its own address is valid.
inline constexpr int kRaggedRows = 1 << 30;

struct RaggedMap {
  CUtensorMap map;
  int tokens = 0;  // in a box, whose rows are ordered by token and then by head
  int heads = 0;
  int batch_step = 0;  // along the second axis
  int token_step = 0;
};

// For a 16-bit tensor with at least one token.
bool fits_ragged_map(const TokenView& tensor, const Sequences& sequences);

// A box has at most 256 rows.
RaggedMap make_ragged_map(const TokenView& tensor, const Sequences& sequences, int heads, int box_tokens,
                          int box_heads = 1);

}  // namespace headwater::cuda
