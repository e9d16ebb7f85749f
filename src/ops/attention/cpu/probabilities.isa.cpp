// The weights of a block, for debugging: exp(s - lse), negated if dropped, and +0 for a key that is not seen.
#include "ops/attention/cpu/kernels.h"
#include "ops/attention/cpu/scorer.h"

namespace headwater::attention::cpu::HW_ISA {

void weigh_block(const Problem& problem, const Probabilities& results, const QueryBlock& block,
                 const ScoreScratch& scratch) {
  Scorer scorer(problem, block, scratch);
  for (KeyTile tile = block.first_tile(); tile; tile = block.tile_after(tile)) {
    scorer.score(tile);
    for (int row = tile.first_row; row < tile.end_row(); ++row) {
      const float lse = origin(*block.element(results.lse, row));
      for (int col = 0; col < tile.cols(); col += kLanes) {
        const Vec scores = load(scratch.scores[row] + col);
        Vec weights = exp_weight(scores - lse);
        if (problem.dropout) weights = scorer.kept(tile, row, col) ? weights : -weights;
        store(scratch.scores[row] + col, scores == -kInfinity ? Vec{} : weights);
      }
      const std::int64_t stride = results.weights.stride[3];
      float* const first = block.element(results.weights, row) + tile.first_key * stride;
      write(scratch.scores.from(row), {first, DType::kFloat32, 1, tile.keys, 0, stride});
    }
  }
}

}  // namespace headwater::attention::cpu::HW_ISA
