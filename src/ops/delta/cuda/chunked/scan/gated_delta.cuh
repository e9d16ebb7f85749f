// The gated delta rule for the scan. One decay serves all channels, so it goes into the tokens' scales and
// the small matrices. q and k in bf16 reach the tensor cores as they arrived, with no rounding at all.
#pragma once

#include "cuda/lanes.cuh"
#include "ops/delta/cuda/chunked/gate.cuh"
#include "ops/delta/cuda/chunked/scan/keyed.cuh"
#include "ops/delta/cuda/chunked/scan/likeness.cuh"

namespace headwater::delta::cuda::chunked {

// Over a whole chunk.
struct HeadDecay {
  float factor;

  HW_DEVICE PerColumn load(int /*column*/) const { return {{factor, factor, factor, factor}}; }
};

template <typename T, int kKeyDim>
struct GatedDelta {
  using Element = T;
  using Step = KeyedStep<GatedDelta>;
  using Table = GateTable<1>;
  static constexpr int kPanels = kKeyDim / kPanel;
  static constexpr int kGroups = most_groups(Rule::kGatedDelta, kKeyDim);

  static constexpr bool kConverts = std::is_same_v<T, fp16>;  // the state needs bf16's range
  static constexpr int kOperands = 2;
  static constexpr int kWriters = 1;
  static constexpr int kToEnd = kOperandA;  // the decay to the end is in the scales
  static constexpr int kLow = 2;            // what converting took from k
  static constexpr int kReaderLow = kLow;
  static constexpr int kStrips = kConverts ? 3 : 2;
  static constexpr bool kBoundByStep = true;

  struct Factors {
    KeyScales scales;
    HeadDecay decay;
  };

  struct Scalars {
    Fetched<1> g, beta;
  };

  static HW_DEVICE Scalars fetch(const Problem& problem, const Job& job, int step) {
    return {fetch_scalars(problem.g, job, step), fetch_scalars(problem.beta, job, step)};
  }

  static HW_DEVICE void prepare(Slot<GatedDelta>& slot, const Scalars& scalars, const Table& table,
                                const ScanParams& params, const Job& job, int step) {
    const float bits = table.channels[0](params.problem.gate.form, scalars.g.floats()[0]).bits;
    const float g = running_sum_of_lanes<kChunk>(lane_id() < job.length_at(step) ? bits : 0.0F);
    KeyScales& scales = slot.factors.scales;
    Fragment kk, qk, qq;  // without decay
    for_each_fragment(slot, [&](const Strip* panel, int column) {
      const Left k = load<Left>(panel[kOperandA], 0, column), q = load<Left>(panel[kOperandQ], 0, column);
      multiply<T>(kk, k, as_right(k));
      multiply<T>(qk, q, as_right(k));
      multiply<T>(qq, q, as_right(q));
    });
    scales.set_keys(diagonal(kk), scalars.beta.floats()[0], params.problem);
    scales.set_queries(diagonal(qq), params, job, step);
    if constexpr (kConverts) convert(slot);

    // dg is a sum over all channels. If the keys erase every direction that the state has, it cancels at any
    // beta.
    Likeness likeness(scales.full_l(kk), params.problem.key_dim);
    likeness.delicate |= likeness.narrow;
    const bool split = choose_care(likeness, slot, params, job, step).split;
    const Fragment decay = decay_between_tokens(g);
    solve(scales.minus_l(kk * decay), scales.m(qk * decay), split, slot.mixers[0]);

    const float total = __shfl_sync(kAllLanes, g, kChunk - 1);
    if (lane_id() < kChunk) {
      scales.k.at(lane_id()) *= exp2_fast(g);
      scales.q.at(lane_id()) *= exp2_fast(g);
      scales.write.at(lane_id()) *= exp2_fast(total - g);
    }
    if (lane_id() == 0) slot.factors.decay.factor = exp2_fast(total);
  }

 private:
  // Lane t has G[t].
  static HW_DEVICE Fragment decay_between_tokens(float g) {
    const auto of = [&](int token) { return __shfl_sync(kAllLanes, g, token); };
    const PerRow row{{of(Fragment::row(0)), of(Fragment::row(2))}};
    const PerColumn column{
        {of(Fragment::column(0)), of(Fragment::column(1)), of(Fragment::column(4)), of(Fragment::column(5))}};
    return generate([&](int i) { return exp2_fast(row[i] - column[i]); });
  }

  static HW_DEVICE void convert(Slot<GatedDelta>& slot) {
#pragma unroll 1
    for (auto& panel : slot.panels) {
#pragma unroll
      for (int channel = 0; channel < kPanel; channel += kFragmentSize) {
        const Split<Left> k = Fine::round(widen<T>(load<Left>(panel[kOperandA], 0, channel)));
        const Left q = as_bf16<T>(load<Left>(panel[kOperandQ], 0, channel));
        __syncwarp();  // all have read what is overwritten
        store(k.high, panel[kOperandA], 0, channel);
        store(k.low, panel[kLow], 0, channel);
        store(q, panel[kOperandQ], 0, channel);
      }
    }
  }
};

}  // namespace headwater::delta::cuda::chunked
