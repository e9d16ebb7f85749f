#include <set>

#include "cuda/gpu_test.cuh"
#include "cuda/piece.cuh"

namespace headwater::cuda {
namespace {

template <typename AnyTile>
void expect_permutation_without_conflicts() {
  std::set<unsigned> all;
  for (int piece = 0; piece < AnyTile::kPieces; ++piece) {
    for (int first = 0; first < AnyTile::kRows; first += 8) {
      std::set<unsigned> banks;
      for (int row = first; row < first + 8; ++row) {
        all.insert(AnyTile::index(row, piece));
        banks.insert(AnyTile::index(row, piece) % 8);
      }
      EXPECT_EQ(banks.size(), 8U);
    }
  }
  EXPECT_EQ(all.size(), AnyTile::kRows * AnyTile::kPieces);
  EXPECT_EQ(*all.rbegin() + 1, all.size());
}

TEST(Swizzle, IsAPermutationWithoutBankConflicts) {
  expect_permutation_without_conflicts<HalfTile<32, 16>>();
  expect_permutation_without_conflicts<Tile<float, 32, 16>>();
  expect_permutation_without_conflicts<HalfTile<16, 64>>();
  expect_permutation_without_conflicts<HalfTile<64, 128>>();
}

using Tiles = GpuTest;
using Wide = HalfTile<32, 64>;

struct Rotated {
  HW_HOST_DEVICE int operator()(int row) const { return row % 16 * 2 + row / 16; }
};

template <typename E>
__global__ void fetch_rotated(TokenView from, int rows, E* to) {
  auto& tile = shared_memory<Tile<E, 32, 64>>();
  prefetch<kWarpSize>(window(from, {0, 0, rows}, 0));
  fetch<kWarpSize>(tile, window<E>(from, {0, 0, rows}, 0), Rotated{});
  wait_for_copies();
  __syncwarp();
  for (int i = lane_id(); i < 32 * 64; i += kWarpSize) to[i] = tile.at(i / 64, i % 64);
}

TEST_F(Tiles, FetchReordersRowsAndPadsWithZeros) {
  const auto from = Matrix<float>::random(32, 128);
  for (const int dim : {40, 37, 64}) {
    const int step = dim == 64 ? 2 : 1;
    const Matrix<float> to(32, 64);
    EXPECT_EQ(from.tokens(dim, step).vectors, dim == 40);
    run(fetch_rotated<float>, kWarpSize, from.tokens(dim, step), 27, to.data());
    expect_elements(
        to, [&](int i, int j) { return Rotated{}(i) < 27 && j < dim ? from(Rotated{}(i), j * step) : 0.0F; });
  }
}

__global__ void copy_columns(TokenView from, TokenView to, int rows) {
  auto& tile = shared_memory<Wide>();
  fill<kWarpSize>(tile, from);
  write_back(tile, 32, window(to, {0, 0, rows}, 0));
}

TEST_F(Tiles, WriteBackStaysInsideTheWindow) {
  const auto from = Matrix<bf16>::random(32, 64);
  for (const int dim : {8, 11, 16}) {
    const Matrix<bf16> to(32, 24, 99.0F);
    run(copy_columns, kWarpSize, from.tokens(), to.tokens(dim), 21);
    expect_elements(to, [&](int i, int j) { return i < 21 && j < dim ? from(i, 32 + j) : 99.0F; });
  }
}

__global__ void double_pieces(TokenView from, TokenView to, int rows) {
  const auto own = [&](const TokenView& tensor) {
    return window(tensor, {0, 0, rows}, 0).from_row(lane_id() / 2).from_column(lane_id() % 2 * 8);
  };
  const auto piece = Piece<bf16>::read(own(from));
  Piece<bf16>::generate([&](int i) { return 2 * piece[i]; }).write(own(to));
}

TEST_F(Tiles, PiecesStayInsideTheWindow) {
  const auto from = Matrix<bf16>::random(16, 16);
  for (const int dim : {8, 11, 16}) {
    const Matrix<bf16> to(16, 16, 99.0F);
    run(double_pieces, kWarpSize, from.tokens(dim), to.tokens(dim), 13);
    expect_elements(to, [&](int i, int j) { return i < 13 && j < dim ? 2 * from(i, j) : 99.0F; });
  }
}

// The block at (16, 48), by each way into registers.
__global__ void load_block(TokenView from, float* plain, float* transposed, float* moved) {
  auto& tile = shared_memory<Wide>();
  fill<kWarpSize>(tile, from);
  spill(widen(load<Left>(tile, 16, 48)), plain);
  spill(widen(load_transposed<Left>(tile, 16, 48)), transposed);
  spill(widen(transpose(load<Left>(tile, 16, 48))), moved);
}

TEST_F(Tiles, LoadAndTranspose) {
  const auto from = Matrix<bf16>::random(32, 64);
  const Matrix<float> plain(16, 16), transposed(16, 16), moved(16, 16);
  run(load_block, kWarpSize, from.tokens(), plain.data(), transposed.data(), moved.data());
  expect_elements(plain, [&](int i, int j) { return from(16 + i, 48 + j); });
  expect_elements(transposed, [&](int i, int j) { return from(16 + j, 48 + i); });
  expect_elements(moved, [&](int i, int j) { return from(16 + j, 48 + i); });
}

__global__ void store_positions(TokenView to) {
  auto& tile = shared_memory<Wide>();
  const Left positions =
      narrow(generate([](int i) { return 16.0F * Fragment::row(i) + Fragment::column(i); }));
  store(positions, tile, 0, 16);
  store_transposed(positions, tile, 16, 16);
  __syncwarp();
  write_back(tile, 16, window(to, {0, 0, 32}, 0));
}

TEST_F(Tiles, StorePlainAndTransposed) {
  const Matrix<bf16> to(32, 16);
  run(store_positions, kWarpSize, to.tokens());
  expect_elements(to, [](int i, int j) { return i < 16 ? 16 * i + j : 16 * j + i - 16; });
}

__global__ void add_lane_to_rows(TokenView data) {
  auto& tile = shared_memory<Wide>();
  fill<kWarpSize>(tile, data);
  for (int first = 0; first < 32; first += 4) {
    Matrices rows = load_rows(tile, first);
    for (int i = 0; i < 4; ++i) {
      rows.x[i] = pack<bf16>(unpack<bf16>(rows.x[i]).x + lane_id(), unpack<bf16>(rows.x[i]).y + i);
    }
    __syncwarp();
    store_rows(rows, tile, first);
  }
  __syncwarp();
  for (int column = 0; column < 64; column += 16)
    write_back(tile, column, window(data, {0, 0, 32}, 0).from_column(column));
}

TEST_F(Tiles, RowsGiveEachLaneTwoColumns) {
  const Matrix<bf16> data(32, 64, 1.0F);
  run(add_lane_to_rows, kWarpSize, data.tokens());
  expect_elements(data, [](int i, int j) { return 1 + (j % 2 == 0 ? j / 2 : i % 4); });
}

__global__ void spread_columns(float* to) {
  auto& vector = shared_memory<ColumnVector<32>>();
  vector.at(lane_id()) = lane_id();
  __syncwarp();
  spill(generate([](int i) { return 1.0F + Fragment::row(i); }) * vector.load(16), to);
}

TEST_F(Tiles, ColumnVectorScalesColumns) {
  const Matrix<float> to(16, 16);
  run(spread_columns, kWarpSize, to.data());
  expect_elements(to, [](int i, int j) { return (1 + i) * (16 + j); });
}

}  // namespace
}  // namespace headwater::cuda
