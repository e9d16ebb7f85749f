// The memory that one worker uses for one task. A matrix has a row for each row of the block, or for each key
// of the tile; K and V are padded with zeros to whole vectors. Past a short tile's keys, rows and columns
// hold anything.
#pragma once

#include "core/workspace.h"
#include "ops/attention/cpu/block.h"

namespace headwater::attention::cpu {

// What every pass needs to find a tile's scores.
struct ScoreScratch {
  Matrix q;
  Matrix key_rows;     // K or V, whichever is needed next, so as to fill less of the cache
  Matrix key_columns;  // likewise K^T or V^T
  Matrix scores;       // and then the weights
  Matrix slopes;       // ALiBi's: one row with a lane per head of the group
  TileBits bits;
};

struct ForwardScratch : ScoreScratch {
  Matrix o;
  Matrix totals;  // a vector for each row, whose lanes add up to the sum of its weights
  float* peaks;   // for each row, a score close to its largest
};

struct BackwardScratch : ScoreScratch {
  Matrix d_o, dq;
  Matrix d_scores;    // dP, and then dS
  Matrix cap_slopes;  // the softcap's derivative at each score
  float* lse;
  float* delta;
};

ScoreScratch take_score_scratch(Arena& arena, const Problem& problem);
ForwardScratch take_forward_scratch(Arena& arena, const Problem& problem);
BackwardScratch take_backward_scratch(Arena& arena, const Problem& problem);

}  // namespace headwater::attention::cpu
