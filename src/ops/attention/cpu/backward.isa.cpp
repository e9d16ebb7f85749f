// The backward pass of a block. With delta = dO . O - d_lse for each row, and for each tile:
//
//   P  = exp(S - lse)
//   dS = scale * P * (gain * kept * dO V^T - delta) * (1 - tanh^2)
//   dQ += dS K        dK += dS^T Q        dV += (gain * kept * P)^T dO
//
// dQ is the block's own. Other blocks add to the same dK and dV, so they take turns: see key_sums.h.
#include "ops/attention/cpu/kernels.h"
#include "ops/attention/cpu/scorer.h"

namespace headwater::attention::cpu::HW_ISA {
namespace {

using headwater::cpu::head_rows;

void read_row_terms(const Problem& problem, const Backward& gradients, const QueryBlock& block,
                    const BackwardScratch& scratch) {
  const int values = padded(problem.value_dim);
  const Matrix o = scratch.key_rows;  // which is free until the first tile
  for (int row = 0; row < block.rows(); ++row) {
    const int head = block.first_head() + row % block.group;
    read(head_rows(gradients.o, block.extent.queries.batch, block.token(row / block.group), head, 1,
                   problem.value_dim),
         o);
    const float d_lse = gradients.d_lse ? *block.element(gradients.d_lse, row) : 0.0F;
    scratch.delta[row] = dot(scratch.d_o[row], o[0], values) - d_lse;
    scratch.lse[row] = origin(*block.element(gradients.lse, row));
  }
}

// Turns the scores into gain * kept * P, and dP into dS.
void differentiate(const Problem& problem, const Scorer& scorer, const KeyTile& tile,
                   const BackwardScratch& scratch) {
  for (int row = tile.first_row; row < tile.end_row(); ++row) {
    float* const scores = scratch.scores[row];
    float* const d_scores = scratch.d_scores[row];
    const float lse = scratch.lse[row];
    const float delta = scratch.delta[row];
    for (int col = 0; col < tile.cols(); col += kLanes) {
      Vec weights = exp_weight(load(scores + col) - lse);
      Vec d_weights = load(d_scores + col);
      Vec slopes = problem.scale * weights;
      if (problem.softcap > 0.0F) slopes *= load(scratch.cap_slopes[row] + col);
      if (problem.dropout) {
        const auto kept = scorer.kept(tile, row, col);
        weights = kept ? problem.dropout.gain * weights : Vec{};
        d_weights = kept ? problem.dropout.gain * d_weights : Vec{};
      }
      store(scores + col, weights);
      store(d_scores + col, slopes * (d_weights - delta));
    }
  }
}

}  // namespace

void backward_block(const Problem& problem, const Backward& gradients, const QueryBlock& block,
                    const BackwardScratch& scratch, const KeySums::Turn& turn) {
  const int channels = padded(problem.key_dim);
  const int values = padded(problem.value_dim);
  Scorer scorer(problem, block, scratch);
  scorer.read_rows(gradients.d_o, problem.value_dim, scratch.d_o);
  read_row_terms(problem, gradients, block, scratch);
  clear(scratch.dq, block.rows(), channels);

  for (KeyTile tile = block.first_tile(); tile; tile = block.tile_after(tile)) {
    const int first = tile.first_row;
    const Matrix d_o = scratch.d_o.from(first);
    const Matrix d_scores = scratch.d_scores.from(first);
    Prefetcher& upcoming = scorer.upcoming;

    scorer.score(tile, scratch.cap_slopes);
    const Matrix v = scorer.key_columns(problem.v, problem.value_dim, tile);
    set_product({tile.rows, tile.cols(), problem.value_dim}, 1.0F, d_o, v, d_scores, upcoming);
    differentiate(problem, scorer, tile, scratch);
    const Matrix k = scorer.key_rows(problem.k, problem.key_dim, tile);
    add_product({tile.rows, channels, tile.keys}, d_scores, k, scratch.dq.from(first), upcoming);

    scorer.prefetch(problem.k, problem.key_dim, block.tile_after(tile));
    turn.wait_for(tile);
    add_product({tile.keys, channels, tile.rows}, Transposed{d_scores}, scratch.q.from(first),
                turn.dk.from(tile.first_key), upcoming);
    add_product({tile.keys, values, tile.rows}, Transposed{scratch.scores.from(first)}, d_o,
                turn.dv.from(tile.first_key), upcoming);
    turn.release(tile);
  }

  scorer.write_rows(scratch.dq, gradients.dq, problem.key_dim);
}

}  // namespace headwater::attention::cpu::HW_ISA
