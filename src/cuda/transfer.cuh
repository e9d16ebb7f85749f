// Moves between tiles and tensors of any strides. What lies outside the tensor is read as zero and not
// written.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "cuda/tile.cuh"
#include "cuda/token_view.h"

namespace headwater::cuda {

// Some tokens of one head in global memory, a token to a row.
template <typename E>
struct Window {
  E* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
  int rows;
  int columns;
  bool vectors;

  // For a window that has them, to let the compiler know.
  HW_DEVICE Window known_vectors() const { return {data, row_stride, 1, rows, columns, true}; }

  HW_DEVICE Window from_row(int row) const {
    return {data + row * row_stride, row_stride, column_stride, rows - row, columns, vectors};
  }

  HW_DEVICE Window from_column(int column) const {
    return {data + column * column_stride, row_stride, column_stride, rows, columns - column, vectors};
  }
};

template <typename E = std::uint16_t>
HW_DEVICE Window<E> window(const TokenView& tensor, const Span& tokens, int head) {
  const View& view = tensor.view;
  return {view.at<E>(tokens.batch, tokens.begin, head),
          view.stride[1],
          view.stride[3],
          static_cast<int>(tokens.length),
          tensor.dim,
          tensor.vectors};
}

// An order says which of the window's rows a row of the tile holds. It may only permute the number's bits.
struct SameOrder {
  HW_DEVICE int operator()(int row) const { return row; }
};

// Calls move(piece of the tile, its address in the window, whether that is inside), shared among kThreads.
template <int kThreads, int kColumns, typename AnyTile, typename E, typename Order, typename Move>
HW_DEVICE void for_each_piece(AnyTile& tile, int first_column, const Window<E>& window, Order order,
                              Move move) {
  constexpr int kPieces = kColumns / AnyTile::kPieceSize;
  constexpr int kRowsAtOnce = kThreads / kPieces;
  static_assert(AnyTile::kRows % kRowsAtOnce == 0);
  const unsigned thread = thread_id() % kThreads;
  const Window<E> own = window.known_vectors()
                            .from_row(order(thread / kPieces))
                            .from_column(thread % kPieces * AnyTile::kPieceSize);
  const int rows = own.columns > 0 ? own.rows : 0;
  E* const first = opaque(own.data);  // or the compiler multiplies by the stride for each row
#pragma unroll
  for (int row = 0; row < AnyTile::kRows; row += kRowsAtOnce) {
    move(tile.piece(row, first_column / AnyTile::kPieceSize, thread / kPieces, thread % kPieces),
         first + order(row) * own.row_stride, order(row) < rows);
  }
}

// The same by single elements, for a window that does not allow 16-byte accesses.
template <int kThreads, int kColumns, typename AnyTile, typename E, typename Order, typename Move>
HW_DEVICE void for_each_element(AnyTile& tile, int first_column, const Window<E>& window, Order order,
                                Move move) {
#pragma unroll 1
  for (unsigned i = thread_id() % kThreads; i < AnyTile::kRows * kColumns; i += kThreads) {
    const int row = i / kColumns;
    const int column = i % kColumns;
    move(tile.at(row, first_column + column),
         window.data + order(row) * window.row_stride + column * window.column_stride,
         order(row) < window.rows && column < window.columns);
  }
}

// The tile is ready after wait_for_copies() and a barrier among the kThreads threads.
template <int kThreads, typename AnyTile, typename E, typename Order = SameOrder>
HW_DEVICE void fetch(AnyTile& tile, const Window<E>& from, Order order = {}) {
  if (from.vectors) {
    for_each_piece<kThreads, AnyTile::kColumns>(
        tile, 0, from, order,
        [](uint4& piece, const E* source, bool inside) { copy_async(&piece, source, inside); });
  } else {
    for_each_element<kThreads, AnyTile::kColumns>(
        tile, 0, from, order,
        [](E& element, const E* source, bool inside) { element = inside ? *source : E{}; });
  }
}

// One warp writes the 16 columns of the tile from `column` on to the window's first.
template <typename AnyTile, typename E, typename Order = SameOrder>
HW_DEVICE void write_back(const AnyTile& tile, int column, const Window<E>& to, Order order = {}) {
  if (to.vectors) {
    for_each_piece<kWarpSize, kFragmentSize>(tile, column, to, order,
                                             [](uint4 piece, E* target, bool inside) {
                                               if (inside) *reinterpret_cast<uint4*>(target) = piece;
                                             });
  } else {
    for_each_element<kWarpSize, kFragmentSize>(tile, column, to, order,
                                               [](const E& element, E* target, bool inside) {
                                                 if (inside) *target = element;
                                               });
  }
}

// One warp asks for the line at the start of each of the window's first kRows rows to be brought into L2.
template <int kRows, typename E>
HW_DEVICE void prefetch(const Window<E>& window) {
  const Window<E> own = window.from_row(lane_id());
  if (own.columns <= 0) return;
#pragma unroll
  for (int row = 0; row < kRows; row += kWarpSize) {
    if (row < own.rows) prefetch_line(own.data + row * own.row_stride);
  }
}

}  // namespace headwater::cuda
