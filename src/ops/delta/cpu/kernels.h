// The delta rule's kernels. Each call takes one team of value heads through one sequence.
#pragma once

#include "cpu/gate_sums.h"
#include "cpu/isa.h"
#include "ops/delta/cpu/scratch.h"
#include "ops/delta/params.h"

namespace headwater::delta::cpu {

HW_DECLARE_FOR_EACH_ISA(
    // Every result may be absent, o included.
    void forward_team(const Problem& problem, const Forward& results, const Team& team,
                      const ForwardScratch& scratch);

    // Needs the saved states. dq and dk are indexed by value head, and `sums` by member.
    void backward_team(const Problem& problem, const Backward& gradients, const Team& team,
                       const BackwardScratch& scratch, const headwater::cpu::HeadSums* sums);

    // Sums an fp32 gradient that is indexed by value head over the heads that share `key_head`.
    void sum_group(const Problem& problem, const View& from, const View& to, const Span& tokens,
                   int key_head);)

}  // namespace headwater::delta::cpu
