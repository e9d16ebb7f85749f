// Reads a block's queries and keys, and finds their scores a tile at a time.
//
// Every pass gets its scores here, and a score's bits do not depend on the tile that it falls in. So even a
// huge one cancels its lse in the backward pass.
#pragma once

#include "cpu/convert.h"
#include "cpu/copy.h"
#include "cpu/product.h"
#include "ops/attention/cpu/scratch.h"
#include "ops/attention/cpu/weights.h"

namespace headwater::attention::cpu::HW_ISA {

class Scorer {
 public:
  Scorer(const Problem& problem, const QueryBlock& block, const ScoreScratch& scratch);

  // The block's rows of a [batch, time, head, dim] view.
  void read_rows(const View& view, int dim, Matrix to) const;
  void write_rows(Matrix from, const View& view, int dim) const;

  // The tile's part of k or v, as rows or as columns. A call overwrites what earlier ones returned.
  Matrix key_rows(const View& view, int dim, const KeyTile& tile) const;
  Matrix key_columns(const View& view, int dim, const KeyTile& tile) const;

  // Fills the tile's rows of scratch.scores, with -inf where the key is not seen or lies past the tile, and
  // draws their dropout bits. Stores the softcap's derivatives if there is a matrix for them.
  void score(const KeyTile& tile, Matrix cap_slopes = {});

  // Which weights of a vector dropout keeps.
  HW_INLINE auto kept(const KeyTile& tile, int row, int col) const {
    Shorts bits;
    __builtin_memcpy(&bits, scratch_.bits.at(tile, row, col), sizeof bits);
    return extend(bits) >= problem_.dropout.threshold;
  }

  // Queues the tile's part of k or v for the next product to fetch. Any earlier, and it would leave the cache
  // again before its use. score() does this for the tile's values.
  void prefetch(const View& view, int dim, const KeyTile& tile);

  Prefetcher upcoming;

 private:
  template <typename Body>
  void for_each_run(const View& view, int dim, const KeyTile& tile, Body body) const;

  void apply_softcap(const KeyTile& tile, Matrix cap_slopes) const;
  void add_alibi(const KeyTile& tile) const;
  void apply_mask(const KeyTile& tile) const;

  const Problem& problem_;
  const QueryBlock& block_;
  const ScoreScratch& scratch_;
};

}  // namespace headwater::attention::cpu::HW_ISA
