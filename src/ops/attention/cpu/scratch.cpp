#include "ops/attention/cpu/scratch.h"

#include <algorithm>

namespace headwater::attention::cpu {
namespace {

using headwater::cpu::kMaxLanes;
using headwater::cpu::take_matrix;

int most_rows(const Problem& problem) { return block_queries(problem) * problem.group(); }

}  // namespace

ScoreScratch take_score_scratch(Arena& arena, const Problem& problem) {
  const int rows = most_rows(problem);
  const int dim = std::max(problem.key_dim, problem.value_dim);
  return {.q = take_matrix(arena, rows, problem.key_dim),
          .key_rows = take_matrix(arena, kTileKeys, dim),
          .key_columns = take_matrix(arena, padded(dim), kTileKeys),
          .scores = take_matrix(arena, rows, kTileKeys),
          .slopes = take_matrix(arena, 1, problem.group()),
          .bits = {arena.take<std::uint16_t>(problem.dropout ? std::int64_t{rows} * TileBits::kStride : 0)}};
}

ForwardScratch take_forward_scratch(Arena& arena, const Problem& problem) {
  const int rows = most_rows(problem);
  ForwardScratch scratch{take_score_scratch(arena, problem)};
  scratch.o = take_matrix(arena, rows, problem.value_dim);
  scratch.totals = take_matrix(arena, rows, kMaxLanes);
  scratch.peaks = arena.take<float>(rows);
  return scratch;
}

BackwardScratch take_backward_scratch(Arena& arena, const Problem& problem) {
  const int rows = most_rows(problem);
  BackwardScratch scratch{take_score_scratch(arena, problem)};
  scratch.d_o = take_matrix(arena, rows, problem.value_dim);
  scratch.dq = take_matrix(arena, rows, problem.key_dim);
  scratch.d_scores = take_matrix(arena, rows, kTileKeys);
  if (problem.softcap > 0.0F) scratch.cap_slopes = take_matrix(arena, rows, kTileKeys);
  scratch.lse = arena.take<float>(rows);
  scratch.delta = arena.take<float>(rows);
  return scratch;
}

}  // namespace headwater::attention::cpu
