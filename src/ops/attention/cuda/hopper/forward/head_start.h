// Memory would be idle for the 2 us that a block takes to find its first tile. Short sequences are taken up
// from the last to the first, so meanwhile each block asks for a piece from the end of q, and of k, to be
// brought into L2. The piece need not be its own.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/sequences.h"

namespace headwater::attention::cuda::hopper {

struct HeadStart {
  // More would hold up the first copies.
  static constexpr int kPieceBytes = 16 << 10;
  static constexpr int kMostPieces = 128;

  const std::byte* end = nullptr;
  unsigned pieces = 0;

  // For a dense batch with tokens, and strides that are not negative. It has no pieces unless the tensor
  // fills the memory that it spans, or shares each token's row with no more than two others.
  static HeadStart of(const View& view, const Sequences& sequences, int heads, int dim) {
    const std::int64_t width = std::int64_t{heads} * dim;
    const std::int64_t row = std::clamp(view.stride[1], width, 3 * width);
    const std::int64_t span = view.offset(sequences.batch - 1, sequences.tokens - 1, heads - 1) + dim;
    if (span > sequences.batch * sequences.tokens * row) return {};
    const std::int64_t bytes = span * size_of(view.dtype);
    return {static_cast<const std::byte*>(view.data) + bytes,
            static_cast<unsigned>(std::min<std::int64_t>(bytes / kPieceBytes, kMostPieces))};
  }

  HW_HOST_DEVICE const std::byte* piece(unsigned index) const {
    return end - std::size_t{index + 1} * kPieceBytes;
  }
};

}  // namespace headwater::attention::cuda::hopper
