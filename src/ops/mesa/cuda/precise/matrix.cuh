// Matrices in global memory, read and written by tiles: the caller's, and a block's own.
#pragma once

#include "ops/mesa/cuda/precise/tile.cuh"

namespace headwater::mesa::cuda::precise {

// A matrix whose columns are the last axis of a view. Tiles read zeros past its edges, and write nothing
// there.
struct Window {
  const View& view;
  std::int64_t origin;
  std::int64_t row_stride;
  int rows, columns;

  static HW_DEVICE Window of_tokens(const View& view, const Span& chunk, int head, int dim) {
    return {view, view.offset(chunk.batch, chunk.begin, head), view.stride[1], static_cast<int>(chunk.length),
            dim};
  }

  // An absent state is all zeros.
  static HW_DEVICE Window of_state(const View& view, std::int64_t index, int head, int rows, int columns) {
    return {view, view.offset(index, head, 0), view.stride[2], view ? rows : 0, columns};
  }

  // The dtype is tested once, so that all the loads are in flight together.
  HW_DEVICE Tile load(int row, int column) const {
    Tile tile;
    if (view.dtype == DType::kFloat32) {
      for_each_inside(row, column, [&](int i, int j, std::int64_t offset) {
        tile[i][j] = static_cast<const float*>(view.data)[offset];
      });
      return tile;
    }
    std::uint32_t bits[kPatch][kPatch] = {};
    for_each_inside(row, column, [&](int i, int j, std::int64_t offset) {
      bits[i][j] = static_cast<const std::uint16_t*>(view.data)[offset];
    });
    for_each_element([&](int i, int j) {
      tile[i][j] = view.dtype == DType::kBFloat16 ? unpack<bf16>(bits[i][j]).x : unpack<fp16>(bits[i][j]).x;
    });
    return tile;
  }

  HW_DEVICE void store(int row, int column, const Tile& tile) const {
    for_each_inside(row, column,
                    [&](int i, int j, std::int64_t offset) { store_float(view, offset, tile[i][j]); });
  }

  template <typename Visit>
  HW_DEVICE void for_each_inside(int row, int column, Visit visit) const {
    const int top = row * kTile + first_row();
    const int left = column * kTile + first_column();
    const std::int64_t corner = origin + top * row_stride + left * view.stride[3];
    for_each_element([&](int i, int j) {
      if (top + i < rows && left + j < columns) visit(i, j, corner + i * row_stride + j * view.stride[3]);
    });
  }
};

// Scratch memory for a matrix of whole tiles, of which each block has its own. A thread touches only its own
// patches, so it needs no barriers.
struct Matrix {
  Quad* data;
  int rows, columns;  // in tiles

  Matrix(Arena& arena, const Plan& plan, int row_tiles, int column_tiles)
      : data(arena.take<Quad>(plan.blocks * row_tiles * column_tiles * kPatch * kThreads)),
        rows(row_tiles),
        columns(column_tiles) {}

  HW_DEVICE Quad* patch(int row, int column) const {
    return data + (((blockIdx.x * rows + row) * columns + column) * kPatch * kThreads + thread_id());
  }

  HW_DEVICE Tile load(int row, int column) const {
    const Quad* from = patch(row, column);
    Tile tile;
    for_each_row([&](int i) { tile[i] = from[i * kThreads]; });
    return tile;
  }

  HW_DEVICE void store(int row, int column, const Tile& tile) const {
    Quad* to = patch(row, column);
    for_each_row([&](int i) { to[i * kThreads] = tile[i]; });
  }

  // For a matrix that has a row for each token of a chunk, and so is one tile high.
  HW_DEVICE Tile operator[](int column) const { return load(0, column); }
  HW_DEVICE void set(int column, const Tile& tile) const { store(0, column, tile); }

  template <typename Visit>
  HW_DEVICE void for_each_column(Visit visit) const {
#pragma unroll 1
    for (int column = 0; column < columns; ++column) visit(column);
  }

  template <typename Visit>
  HW_DEVICE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) for_each_column([&](int column) { visit(row, column); });
  }

  HW_DEVICE void fill(const Window& from) const {
    for_each_tile([&](int row, int column) { store(row, column, from.load(row, column)); });
  }

  HW_DEVICE void copy_to(const Window& to) const {
    for_each_tile([&](int row, int column) { to.store(row, column, load(row, column)); });
  }
};

// One tile of a b or of a b^T, where a is one tile high.
template <Form kForm>
HW_DEVICE Tile product(const Matrix& a, const Matrix& b, int column = 0) {
  static_assert(kForm != Form::kAtB);
  Tile sum;
  a.for_each_column([&](int inner) {
    add_product<kForm>(sum, a[inner], kForm == Form::kAB ? b.load(inner, column) : b.load(column, inner));
  });
  return sum;
}

}  // namespace headwater::mesa::cuda::precise
