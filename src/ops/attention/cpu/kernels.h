// Attention's kernels. Each call is one task.
#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "ops/attention/cpu/key_sums.h"
#include "ops/attention/cpu/scratch.h"
#include "ops/attention/params.h"

namespace headwater::attention::cpu {

// One row of a [batch, time, head, dim] view.
struct RowIndex {
  std::int64_t batch, token;
  int head;
};

HW_DECLARE_FOR_EACH_ISA(void forward_block(const Problem& problem, const Forward& results,
                                           const QueryBlock& block, const ForwardScratch& scratch);

                        // Writes only the weights of the block's keys.
                        void weigh_block(const Problem& problem, const Probabilities& results,
                                         const QueryBlock& block, const ScoreScratch& scratch);

                        // Writes dq, and leaves dk and dv in the sums.
                        void backward_block(const Problem& problem, const Backward& gradients,
                                            const QueryBlock& block, const BackwardScratch& scratch,
                                            const KeySums::Turn& turn);

                        void merge_row(const Merge& parts, const Forward& results, const RowIndex& row);

                        void merge_row_backward(const Merge& parts, const MergeBackward& gradients,
                                                const RowIndex& row);)

}  // namespace headwater::attention::cpu
