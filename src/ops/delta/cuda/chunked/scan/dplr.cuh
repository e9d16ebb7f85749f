// DPLR's rule for the scan. a and q read the state, b writes what a has read, and k writes v.
//
// With decayed products of two tokens, and the scale in those of q:
//
//   Lab[i, j] = a[i] . b[j]    and    Lak[i, j] = a[i] . k[j]    for j < i
//   Mqb[i, j] = q[i] . b[j]    and    Mqk[i, j] = q[i] . k[j]    for j <= i
//   T = (I - Lab)^-1                  W = Mqb T
//
// Lab goes to the solve in fp32, and Lak, which feeds it too, is always split. With key_rate, the strips of a
// and b arrive as RWKV-7's kk and rate, and each reader of them forms -kk and kk * rate.
#pragma once

#include "ops/delta/cuda/chunked/scan/dplr_panel.cuh"
#include "ops/delta/cuda/chunked/scan/likeness.cuh"
#include "ops/delta/cuda/chunked/scan/state.cuh"

namespace headwater::delta::cuda::chunked {

template <typename Rule>
class DplrStep {
 public:
  static constexpr bool kCarries = false;

  //   R = Ah S + Lak V      E = T R      O = scale Qh S + W R + Mqk V      S' = decay S + Bw^T E + Kw^T V
  template <typename AnyState>
  static HW_DEVICE void forward(AnyState& state, Slot<Rule>& slot, int chunk) {
    const Left v = as_bf16<T>(state.load_input(slot));
    Fragment reads[2];
    multiply(reads[0], v, load<Right>(slot.mixers[1].matrices));
    state.start_reads(reads, slot, kOperandA);
    state.template decay<kOperandA>(reads, slot, slot.care.thorough);
    finish_products(reads);

    const Fragment o = reads[1] * state.scale();
    slot.care.split ? write_forward<Fine>(state, slot, chunk, reads[0], o, v)
                    : write_forward<Coarse>(state, slot, chunk, reads[0], o, v);
  }

  //   dE = T^T Bw dS' + W^T dO      dV = Kw dS' + Mqk^T dO + Lak^T dE
  //   dS = decay dS' + scale Qh^T dO + Ah^T dE
  template <typename AnyState>
  static HW_DEVICE void backward(AnyState& state, Slot<Rule>& slot, int chunk) {
    const bool split = slot.care.split;
    Fragment reads[2];
    state.start_reads(reads, slot, Rule::kToEnd, split);
    state.template decay<Rule::kToEnd>(reads, slot, slot.care.thorough);
    const Left d_o = state.load_input(slot);
    finish_products(reads);

    split ? write_backward<Fine>(state, slot, chunk, reads[0], reads[1], d_o)
          : write_backward<Coarse>(state, slot, chunk, reads[0], reads[1], d_o);
  }

 private:
  using T = typename Rule::Element;

  template <typename Precision, typename AnyState>
  static HW_DEVICE void write_forward(AnyState& state, Slot<Rule>& slot, int chunk, Fragment errors,
                                      Fragment o, const Left& v) {
    const auto residual = Precision::round(errors);
    const auto& solved = Precision::part(slot.mixers[0].matrices);
    multiply(errors, residual, load<Right>(solved));
    multiply(o, residual, load<Right>(solved, kChunk));
    multiply(o, v, load<Right>(Precision::part(slot.mixers[1].matrices), kChunk));
    const auto update = Precision::round(errors);
    state.stage_output(slot, o);

    state.begin_writes();
    state.add_writes(update, slot, Rule::kToEnd);
    state.add_writes(v, slot, Rule::kToEnd + 1);
    if constexpr (Precision::kSplit) {
      state.add_writes(update.high, slot, Rule::kLow);
      state.add_writes(v, slot, Rule::kLow + 1);
    }
    commit_products();
    state.emit_output(slot, chunk);
    state.template emit_errors<Precision>(slot, errors, chunk);
    state.finish_writes();
  }

  template <typename Precision, typename AnyState>
  static HW_DEVICE void write_backward(AnyState& state, Slot<Rule>& slot, int chunk, Fragment d_errors,
                                       Fragment dv, const Left& d_o) {
    const auto& solved = Precision::part(slot.mixers[0].matrices);
    multiply(d_errors, Precision::round(d_errors), load_transposed<Right>(solved));
    multiply(d_errors, as_bf16<T>(d_o), load_transposed<Right>(solved, kChunk));
    multiply(dv, as_bf16<T>(d_o), load_transposed<Right>(Precision::part(slot.mixers[1].matrices), kChunk));
    const auto d_output = Precision::round(as_seen_later<T, Precision>(d_o) * state.scale());
    const auto d_read = Precision::round(d_errors);
    multiply(dv, d_read, load_transposed<Right>(slot.mixers[1].matrices));
    state.stage_output(slot, dv);

    state.begin_writes();
    state.add_writes(d_output, slot, kOperandQ);
    state.add_error_reads(d_read, slot);
    commit_products();
    state.emit_output(slot, chunk);
    state.template emit_errors<Precision>(slot, d_errors, chunk);
    state.finish_writes();
  }
};

template <typename T, int kKeyDim>
struct Dplr : DplrLayout {
  using Element = T;
  using Step = DplrStep<Dplr>;
  static constexpr int kPanels = kKeyDim / kPanel;
  static constexpr int kGroups = most_groups(Rule::kDplr, kKeyDim);

  struct Factors {
    ColumnVector<kKeyDim> decay;        // over the whole chunk
    ColumnVector<kChunk> own_b, own_k;  // each token's q . b and q . k, while the panels need the registers
  };

  // There is no gate to look up, and no number for each token.
  struct Table {
    HW_DEVICE void fill(const Problem&, int /*head*/, int /*thread*/, int /*threads*/) {}
  };
  struct Scalars {};
  static HW_DEVICE Scalars fetch(const Problem&, const Job&, int /*step*/) { return {}; }

  static HW_DEVICE void prepare(Slot<Dplr>& slot, Scalars, const Table&, const ScanParams& params,
                                const Job& job, int step) {
    const Problem& problem = params.problem;
    Fragment ab, qb, qk;  // without decay
    for_each_fragment(slot, [&](const Strip* panel, int column) {
      const Left q = load<Left>(panel[kOperandQ], 0, column);
      Right b = load<Right>(panel[kOperandB], 0, column);
      if (problem.key_rate) b = {multiply_elements<T>(b, load<Right>(panel[kOperandA], 0, column))};
      multiply<T>(ab, load<Left>(panel[kOperandA], 0, column), b);  // its sign does not matter
      multiply<T>(qb, q, b);
      multiply<T>(qk, q, load<Right>(panel[kOperandK], 0, column));
    });
    Factors& factors = slot.factors;
    factors.own_b.set_to_diagonal(qb);
    factors.own_k.set_to_diagonal(qk);
    const Care care = choose_care(Likeness(ab, problem.key_dim), slot, params, job, step);

    DplrScores scores;
#pragma unroll 1
    for (int p = 0; p < kPanels; ++p) {
      const float2 total = sum_log_decays(slot.panels[p] + kGate, problem.g.dtype);
      prepare_panel(slot, p, scores, total, job.length_at(step), care, problem.key_rate);
    }

    const float scale = problem.scale;
    store(Fine::round(below_diagonal(scores.a[1])), slot.mixers[1].matrices);
    store(Fine::round(up_to_diagonal(with_diagonal(scores.q[1], factors.own_k.load_rows()) * scale)),
          slot.mixers[1].matrices, kChunk);
    solve(below_diagonal(scores.a[0]),
          up_to_diagonal(with_diagonal(scores.q[0], factors.own_b.load_rows()) * scale), care.split,
          slot.mixers[0]);
  }
};

}  // namespace headwater::delta::cuda::chunked
