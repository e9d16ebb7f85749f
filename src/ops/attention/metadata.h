// The checks of what an attention call's index tensors hold.
#pragma once

#include "core/checks.h"
#include "headwater/attention.h"
#include "ops/attention/params.h"

namespace headwater::attention {

// Reads them always on the CPU, and on a GPU in the checking mode. Entries of the page table that the call
// does not follow may hold anything.
void check_metadata(const Checker& check, const AttentionOptions& options, const Problem& problem,
                    const Append& append, const Execution& execution);

}  // namespace headwater::attention
