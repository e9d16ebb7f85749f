// KDA's rule for the scan: a decay in each channel, which goes into the strips of k and q.
#pragma once

#include "ops/delta/cuda/chunked/gate.cuh"
#include "ops/delta/cuda/chunked/scan/keyed.cuh"
#include "ops/delta/cuda/chunked/scan/panel.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T, int kKeyDim>
struct Kda : PanelLayout<1> {
  using Element = T;
  using Step = KeyedStep<Kda>;
  using Table = GateTable<kKeyDim>;
  static constexpr int kPanels = kKeyDim / kPanel;
  static constexpr int kGroups = most_groups(Rule::kKda, kKeyDim);

  struct Factors {
    ColumnVector<kKeyDim> decay;  // over the whole chunk
    KeyScales scales;
  };

  static HW_DEVICE Fetched<1> fetch(const Problem& problem, const Job& job, int step) {
    return fetch_scalars(problem.beta, job, step);
  }

  static HW_DEVICE void prepare(Slot<Kda>& slot, const Fetched<1>& beta, const Table& table,
                                const ScanParams& params, const Job& job, int step) {
    const Problem& problem = params.problem;
    KeyScales& scales = slot.factors.scales;
    const KeyProducts raw(slot);
    const PerRow own = diagonal(raw.qk);
    scales.set(raw, beta.floats()[0], params, job, step);
    const bool split = choose_precision(Likeness(scales.full_l(raw.kk)), slot, params, job, step);

    Scores<1> scores;
#pragma unroll 1
    for (int p = 0; p < kPanels; ++p) {
      const ChannelGate even = table.channels[p * kPanel + 2 * lane_id()];
      const ChannelGate odd = table.channels[p * kPanel + 2 * lane_id() + 1];
      float2 total;
      with_gate_form(problem.gate.form, [&](GateForm form) {
        total = sum_log_decays(slot.panels[p] + kSpare, problem.g.dtype, [&](float2 g) {
          return float2{even(form, g.x).bits, odd(form, g.y).bits};
        });
      });
      prepare_panel(slot, p, scores, total, job.length_at(step), split);
    }
    solve(scales.minus_l(scores.a[0]), scales.m(with_diagonal(scores.q[0], own)), split, slot.mixers[0]);
  }
};

}  // namespace headwater::delta::cuda::chunked
