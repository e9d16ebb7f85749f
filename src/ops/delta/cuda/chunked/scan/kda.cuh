// KDA's rule for the scan: a decay in each channel, which goes into the strips of k and q.
#pragma once

#include "ops/delta/cuda/chunked/gate.cuh"
#include "ops/delta/cuda/chunked/scan/kda_panels.cuh"
#include "ops/delta/cuda/chunked/scan/keyed.cuh"
#include "ops/delta/cuda/chunked/scan/likeness.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T, int kKeyDim>
struct Kda : KdaLayout {
  using Element = T;
  using Step = KeyedStep<Kda>;
  using Table = GateTable<kKeyDim, kMagnified>;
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
    Fragment kk;  // without decay
    for_each_fragment(slot, [&](const Strip* panel, int column) {
      const Left k = load<Left>(panel[kOperandA], 0, column);
      multiply<T>(kk, k, as_right(k));
    });
    scales.set_keys(diagonal(kk), beta.floats()[0], problem);
    const Care chosen = choose_care(Likeness(scales.full_l(kk), problem.key_dim), slot, params, job, step);
    const Care care{for_all(chosen.split), for_all(chosen.thorough)};

    const KdaScores scores = prepare_panels(slot, table, params, job.length_at(step), care);
    scales.set_queries(sum_over_columns(scores.q_squares), params, job, step);
    if (care.thorough) scales.restore_lengths(sum_over_columns(scores.k_squares), diagonal(scores.kk));
    solve(scales.minus_l(scores.kk), scales.m(with_diagonal(scores.qk, sum_over_columns(scores.own_qk))),
          care.split, slot.mixers[0]);
  }

 private:
  static HW_DEVICE PerRow sum_over_columns(const PerRow& a) {
    return {{sum_lanes<4>(a.x[0]), sum_lanes<4>(a.x[1])}};
  }

  static HW_DEVICE KdaScores prepare_panels(Slot<Kda>& slot, const Table& table, const ScanParams& params,
                                            int length, Care care) {
    const Problem& problem = params.problem;
    const ChannelGate* const own = table.channels + Fragment::row(0);
    KdaScores scores;
    const auto run = [&](const ChunkForm& chunk, GateForm gate) {
      const auto to_bits = [&](Fragment g, int channel) {
        const ChannelGate rows[] = {own[channel], own[channel + 8]};
        with_gate_form(gate, [&](GateForm form) {
          g = generate([&](int i) { return rows[Fragment::row_slot(i)].unclamped(form, g[i]).bits; });
        });
        return g;
      };
      scores = KdaPanels<Kda>(slot, chunk, to_bits).scores;
    };

    // Loops of their own take time to compile, so only the usual chunks get them, and only on Hopper.
    constexpr DType kUsual = std::is_same_v<T, bf16> ? DType::kBFloat16 : DType::kFloat16;
    const bool usual = kHasWgmma && kPanels <= 2 && length == kChunk && problem.g.dtype == kUsual;
    const auto run_usual = [&](Care known, bool queries) {
      with_gate_form(problem.gate.form, [&](GateForm form) { run({kUsual, kChunk, known, queries}, form); });
    };
    if (care.thorough) {
      run({problem.g.dtype, length, {true, true}, true}, problem.gate.form);
    } else if (usual && kPanels == 2 && care.split) {
      run_usual({true, false}, true);
    } else if (usual && kPanels == 2 && !params.has_queries()) {
      run_usual({}, false);
    } else if (usual && !care.split) {
      run_usual({}, true);
    } else {
      run({problem.g.dtype, length, {care.split, false}, true}, problem.gate.form);
    }
    return scores;
  }
};

}  // namespace headwater::delta::cuda::chunked
