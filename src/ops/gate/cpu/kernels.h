// The gate's kernels. Each call takes one head through a run of tokens.
#pragma once

#include "cpu/gate_sums.h"
#include "cpu/isa.h"
#include "ops/gate/params.h"

namespace headwater::gate::cpu {

HW_DECLARE_FOR_EACH_ISA(void forward_head(const Problem& problem, const View& out, const Span& tokens,
                                          int head);

                        void backward_head(const Problem& problem, const Backward& gradients,
                                           const Span& tokens, int head, headwater::cpu::HeadSums sums);

                        // `tokens` starts where a chunk does.
                        void cumsum_head(const Problem& problem, const Cumsum& sum, const Span& tokens,
                                         int head);)

}  // namespace headwater::gate::cpu
