// The calls whose products are their scores, but for a factor that the exponential applies.
#pragma once

#include "ops/attention/params.h"

namespace headwater::attention::cuda {

// It must be positive, and dividing by it must not overflow.
inline bool suits_exponential(float factor) { return factor > 1e-12F && factor < 1e12F; }

inline bool has_plain_scores(const Problem& problem) {
  return problem.softcap == 0.0F && !problem.alibi_slopes && suits_exponential(problem.scale);
}

}  // namespace headwater::attention::cuda
