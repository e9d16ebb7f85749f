#include "ops/attention/cpu/scorer.h"

namespace headwater::attention::cpu::HW_ISA {
namespace {

using headwater::cpu::address;
using headwater::cpu::head_rows;
using headwater::cpu::kMaxLanes;
using headwater::cpu::Slice;
using headwater::cpu::token_rows;

Slice query_rows(const QueryBlock& block, const View& view, int query, int dim) {
  return head_rows(view, block.extent.queries.batch, block.token(query), block.first_head(), block.group,
                   dim);
}

}  // namespace

Scorer::Scorer(const Problem& problem, const QueryBlock& block, const ScoreScratch& scratch)
    : problem_(problem), block_(block), scratch_(scratch) {
  read_rows(problem.q, problem.key_dim, scratch.q);
  if (const View& slopes = problem.alibi_slopes) {
    void* const first = address(slopes, block.sequence, block.first_head(), 0);
    read({first, slopes.dtype, 1, block.group, 0, slopes.stride[1]}, scratch.slopes);
  }
}

void Scorer::read_rows(const View& view, int dim, Matrix to) const {
  for (int query = 0; query < block_.queries; ++query) {
    read(query_rows(block_, view, query, dim), to.from(query * block_.group));
  }
}

void Scorer::write_rows(Matrix from, const View& view, int dim) const {
  for (int query = 0; query < block_.queries; ++query) {
    write(from.from(query * block_.group), query_rows(block_, view, query, dim));
  }
}

// Calls body(rows, key) for each run of the tile's keys that lies in one page. `key` counts within the tile.
template <typename Body>
void Scorer::for_each_run(const View& view, int dim, const KeyTile& tile, Body body) const {
  const Cache& cache = problem_.cache;
  for (int key = 0; key < tile.keys;) {
    const Slot slot = cache.slot(block_.extent.keys, tile.first_key + key);
    int length = tile.keys - key;
    if (cache.page_table && slot.token + length > cache.page_size) length = cache.page_size - slot.token;
    body(token_rows(view, {slot.batch, slot.token, length}, block_.key_head, dim), key);
    key += length;
  }
}

Matrix Scorer::key_rows(const View& view, int dim, const KeyTile& tile) const {
  for_each_run(view, dim, tile, [&](const Slice& rows, int key) { read(rows, scratch_.key_rows.from(key)); });
  return scratch_.key_rows;
}

// A few keys at a time, so that their rows stay in the first-level cache.
Matrix Scorer::key_columns(const View& view, int dim, const KeyTile& tile) const {
  for (int key = 0; key < tile.keys; key += kMaxLanes) {
    const KeyTile few{tile.first_key + key, tile.keys - key < kMaxLanes ? tile.keys - key : kMaxLanes};
    transpose(key_rows(view, dim, few), scratch_.key_columns.from(0, key), kMaxLanes, padded(dim));
  }
  return scratch_.key_columns;
}

void Scorer::prefetch(const View& view, int dim, const KeyTile& tile) {
  upcoming.reset();
  for_each_run(view, dim, tile, [&](const Slice& rows, int /*key*/) { upcoming.add(rows); });
}

void Scorer::score(const KeyTile& tile, Matrix cap_slopes) {
  const Matrix k = key_columns(problem_.k, problem_.key_dim, tile);
  prefetch(problem_.v, problem_.value_dim, tile);

  const bool capped = problem_.softcap > 0.0F;
  set_product({tile.rows, tile.cols(), problem_.key_dim},
              capped ? problem_.scale / problem_.softcap : problem_.scale, scratch_.q.from(tile.first_row), k,
              scratch_.scores.from(tile.first_row), upcoming);
  if (capped) apply_softcap(tile, cap_slopes);
  if (problem_.alibi_slopes) add_alibi(tile);
  apply_mask(tile);
  if (problem_.dropout) scratch_.bits.draw(problem_, block_, tile);
}

void Scorer::apply_softcap(const KeyTile& tile, Matrix cap_slopes) const {
  for (int row = tile.first_row; row < tile.end_row(); ++row) {
    float* const scores = scratch_.scores[row];
    for (int col = 0; col < tile.cols(); col += kLanes) {
      const Vec squashed = tanh(load(scores + col));
      store(scores + col, problem_.softcap * squashed);
      if (cap_slopes.data != nullptr) store(cap_slopes[row] + col, fma(-squashed, squashed, splat(1.0F)));
    }
  }
}

void Scorer::add_alibi(const KeyTile& tile) const {
  for (int row = tile.first_row; row < tile.end_row(); ++row) {
    float* const scores = scratch_.scores[row];
    const float slope = scratch_.slopes(0, row % block_.group);
    const Ints ahead = block_.diagonal(row / block_.group) - tile.first_key - lane_numbers();
    for (int col = 0; col < tile.cols(); col += kLanes) {
      store(scores + col, fma(-slope, abs(__builtin_convertvector(ahead - col, Vec)), load(scores + col)));
    }
  }
}

void Scorer::apply_mask(const KeyTile& tile) const {
  const Mask& mask = problem_.mask;
  for (int query = tile.first_row / block_.group; query * block_.group < tile.end_row(); ++query) {
    const int diagonal = block_.diagonal(query) - tile.first_key;
    const int begin = diagonal - mask.left;
    const int end = diagonal + mask.right < tile.keys ? diagonal + mask.right + 1 : tile.keys;
    if (begin <= 0 && end == tile.cols()) continue;
    for (int col = 0; col < tile.cols(); col += kLanes) {
      const Ints keys = col + lane_numbers();
      const auto seen = (keys >= begin) & (keys < end);
      for (int head = 0; head < block_.group; ++head) {
        float* const scores = scratch_.scores[query * block_.group + head] + col;
        store(scores, seen ? load(scores) : splat(-kInfinity));
      }
    }
  }
}

}  // namespace headwater::attention::cpu::HW_ISA
