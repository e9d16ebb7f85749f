// Reads a block's queries and keys, and finds their scores a tile at a time.
//
// Every pass gets its scores here, and a score's bits do not depend on the tile that it falls in. So even a
// huge one cancels its lse in the backward pass.
#pragma once

#include "cpu/convert.h"
#include "cpu/copy.h"
#include "cpu/math.h"
#include "cpu/product.h"
#include "ops/attention/cpu/scratch.h"

namespace headwater::attention::cpu::HW_ISA {

using namespace headwater::cpu::HW_ISA;  // NOLINT(google-build-using-namespace): the SIMD layer

inline constexpr float kInfinity = __builtin_inff();

// What to subtract from a row's scores, given their peak or their lse. If that is -inf then so are they all,
// and the weights must come out as 0.
HW_INLINE float origin(float level) { return level == -kInfinity ? 0.0F : level; }

class Scorer {
 public:
  Scorer(const Problem& problem, const QueryBlock& block, const ScoreScratch& scratch);

  // The block's rows of a [batch, time, head, dim] view.
  void read_rows(const View& view, int dim, Matrix to) const;
  void write_rows(Matrix from, const View& view, int dim) const;

  // The tile's rows of k or v.
  void read_keys(const View& view, int dim, const KeyTile& tile, Matrix to) const;

  // Fills the tile's rows of scratch.scores, with -inf where the key is not seen or lies past the tile, and
  // draws their dropout bits. Stores the softcap's derivatives if there is a matrix for them.
  void score(const KeyTile& tile, Matrix cap_slopes = {});

  // Which weights of a vector dropout keeps.
  HW_INLINE auto kept(const KeyTile& tile, int row, int col) const {
    Shorts bits;
    __builtin_memcpy(&bits, scratch_.bits.at(tile, row, col), sizeof bits);
    return __builtin_convertvector(bits, Ints) >= static_cast<std::int32_t>(problem_.dropout.threshold);
  }

  Prefetcher upcoming;  // the next tile's keys and values

 private:
  template <typename Body>
  void for_each_run(const View& view, int dim, const KeyTile& tile, Body body) const;

  void prefetch(const KeyTile& tile);
  void apply_softcap(const KeyTile& tile, Matrix cap_slopes) const;
  void add_alibi(const KeyTile& tile) const;
  void apply_mask(const KeyTile& tile) const;

  const Problem& problem_;
  const QueryBlock& block_;
  const ScoreScratch& scratch_;
};

// Multiplies a row of `cols` floats, which is padded to whole vectors.
HW_INLINE void scale_row(float* row, int cols, Vec factor) {
  for (int col = 0; col < cols; col += kLanes) store(row + col, factor * load(row + col));
}

}  // namespace headwater::attention::cpu::HW_ISA
