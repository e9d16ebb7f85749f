// The gate on its own: read a tile, transform it in the first-level cache, write it. cpu/gate.h has the
// formulas.
#include "ops/gate/cpu/kernels.h"

#include "cpu/copy.h"
#include "cpu/gate.h"
#include "cpu/vec.h"

namespace headwater::gate::cpu::HW_ISA {

using namespace headwater::cpu;
using namespace headwater::cpu::HW_ISA;

namespace {

constexpr int kTileRows = 16;
constexpr int kTileCols = kMaxHeadDim;

struct Tile {
  alignas(kBufferAlignment) float values[kTileRows * kTileCols];

  Matrix matrix(int cols) { return {values, padded(cols)}; }
};

// As many channels of one head as a tile holds.
struct Panel {
  int head, first, cols;
  HeadGate gate;

  Slice of(const View& view, const Span& tokens) const {
    return token_rows(view, tokens, head, first + cols).columns(first, cols);
  }
};

// Calls body(panel, tokens) for each tile, down one panel after another.
template <typename Body>
void for_each_tile(const Problem& problem, const Span& tokens, int head, bool reverse, Body body) {
  const auto tiles = ceil_div<std::int64_t>(tokens.length, kTileRows);
  for (int first = 0; first < problem.dim; first += kTileCols) {
    const int cols = problem.dim - first < kTileCols ? problem.dim - first : kTileCols;
    const Panel panel{head, first, cols, HeadGate(problem.gate, head, first, cols)};
    for (std::int64_t i = 0; i < tiles; ++i)
      body(panel, part(tokens, reverse ? tiles - 1 - i : i, kTileRows));
  }
}

Matrix read_gate(const Problem& problem, const Panel& panel, const Span& tokens, Tile& tile) {
  const Matrix g = tile.matrix(panel.cols);
  read(panel.of(problem.raw, tokens), g);
  panel.gate.apply(g, static_cast<int>(tokens.length));
  return g;
}

}  // namespace

void forward_head(const Problem& problem, const View& out, const Span& tokens, int head) {
  Tile tile;
  for_each_tile(problem, tokens, head, false, [&](const Panel& panel, const Span& rows) {
    write(read_gate(problem, panel, rows, tile), panel.of(out, rows));
  });
}

void backward_head(const Problem& problem, const Backward& gradients, const Span& tokens, int head,
                   HeadSums sums) {
  Tile raw_tile;
  Tile gradient_tile;
  for_each_tile(problem, tokens, head, false, [&](const Panel& panel, const Span& rows) {
    const Matrix raw = raw_tile.matrix(panel.cols);
    const Matrix gradient = gradient_tile.matrix(panel.cols);
    read(panel.of(problem.raw, rows), raw);
    read(panel.of(gradients.d_out, rows), gradient);
    panel.gate.backward(raw, gradient, static_cast<int>(rows.length), sums);
    write(gradient, panel.of(gradients.d_raw, rows));
  });
}

void cumsum_head(const Problem& problem, const Cumsum& sum, const Span& tokens, int head) {
  const auto restarts = [&](std::int64_t position) {
    const std::int64_t edge = sum.reverse ? position + 1 : position;
    return (edge & (sum.chunk_size - 1)) == 0 || edge == tokens.length;
  };
  Tile tile;
  float totals[kTileCols] = {};
  for_each_tile(problem, tokens, head, sum.reverse, [&](const Panel& panel, const Span& rows) {
    const Matrix g = read_gate(problem, panel, rows, tile);
    for (std::int64_t i = 0; i < rows.length; ++i) {
      const std::int64_t row = sum.reverse ? rows.length - 1 - i : i;
      const bool restart = restarts(rows.begin + row - tokens.begin);
      for (int col = 0; col < panel.cols; col += kLanes) {
        const Vec total = load(g[row] + col) + (restart ? Vec{} : load(totals + col));
        store(totals + col, total);
        store(g[row] + col, sum.scale * total);
      }
    }
    write(g, panel.of(sum.out, rows));
  });
}

}  // namespace headwater::gate::cpu::HW_ISA
