// What KDA and the gated delta rule share. Both read and write the state with one key.
//
// q and k go to the tensor cores unnormalised. Their scales rq and r, and c = beta r, are applied in fp32 to
// the small matrices. With kk and qk the decayed products of two tokens:
//
//   L[i, j] = r[i] kk[i, j] c[j] for j < i        M[i, j] = rq[i] qk[i, j] c[j] for j <= i
//   T = (I + L)^-1                                W = M T
#pragma once

#include "cuda/activations.cuh"
#include "cuda/fetch.cuh"
#include "ops/delta/cuda/chunked/scan/state.cuh"

namespace headwater::delta::cuda::chunked {

// One number for each token goes straight to registers. Lane t takes token t.
HW_DEVICE Fetched<1> fetch_scalars(const View& view, const Job& job, int step) {
  return {view, view.offset(job.batch, job.first_token(step) + lane_id(), job.head), 0,
          lane_id() < job.length_at(step)};
}

struct KeyScales {
  ColumnVector<kChunk> k, q, write;  // r, rq and c

  // These take the squared lengths, and lane t has token t's beta.
  HW_DEVICE void set_keys(const PerRow& squares, float beta, const Problem& problem) {
    const float scale = inverse_norm(squares, problem);
    if (lane_id() < kChunk) {
      k.at(lane_id()) = scale;
      write.at(lane_id()) = scale * activate_beta(beta, problem.beta_activation);
    }
    __syncwarp();
  }

  HW_DEVICE void set_queries(const PerRow& squares, const ScanParams& params, const Job& job, int step) {
    const float scale = inverse_norm(squares, params.problem) * params.problem.scale;
    const int token = lane_id();
    if (token < kChunk) q.at(token) = scale;
    if (params.scales.data != nullptr && job.first_value == 0 && token < job.length_at(step))
      params.scales.at(job.batch, job.first_token(step) + token, job.head) = {scale, k.at(token)};
    __syncwarp();
  }

  // A reader that was rounded to `rounded` of `exact` along its own key gets that back. Otherwise a
  // reflection would grow or shrink the state, by the same factor at each token with that key.
  HW_DEVICE void restore_lengths(const PerRow& exact, const PerRow& rounded) {
    constexpr float kMostRounding = 0x1p-7F;
    const float factor = __fdividef(spread_diagonal(exact), spread_diagonal(rounded));
    if (lane_id() < kChunk && fabsf(factor - 1.0F) < kMostRounding) k.at(lane_id()) *= factor;
    __syncwarp();
  }

  static HW_DEVICE float inverse_norm(const PerRow& squares, const Problem& problem) {
    return problem.qk_l2norm ? rsqrtf(spread_diagonal(squares) + kL2NormEpsilon) : 1.0F;
  }

  HW_DEVICE Fragment full_l(const Fragment& kk) const { return kk * k.load_rows() * write.load(); }
  HW_DEVICE Fragment minus_l(const Fragment& kk) const { return below_diagonal(full_l(kk * -1.0F)); }
  HW_DEVICE Fragment m(const Fragment& qk) const { return up_to_diagonal(qk * q.load_rows() * write.load()); }
};

// The step over a prepared chunk. Kh, Qh and Kw are k and q with their decays, which are in the strips or in
// the scales.
template <typename Rule>
class KeyedStep {
 public:
  static constexpr bool kCarries = Rule::kPanels > 1;  // narrow keys have direct summaries

  //   R = V - r Kh S      E = T R      O = rq Qh S + W R      S' = decay S + Kw^T (c E)
  template <typename AnyState>
  static HW_DEVICE void forward(AnyState& state, Slot<Rule>& slot, int chunk) {
    const bool split = slot.care.split;
    Fragment reads[2];
    state.start_reads(reads, slot, kOperandA);
    split ? finish_forward<Fine>(state, slot, chunk, reads)
          : finish_forward<Coarse>(state, slot, chunk, reads);
  }

  //   dV = T^T (c Kw dS') + W^T dO      dS = decay dS' + Qh^T (rq dO) - Kh^T (r dV)
  template <typename AnyState>
  static HW_DEVICE void backward(AnyState& state, Slot<Rule>& slot, int chunk) {
    const bool split = slot.care.split;
    Fragment reads[1];
    state.start_reads(reads, slot, Rule::kToEnd, kRoundsKeys && split);
    split ? finish_backward<Fine>(state, slot, chunk, reads)
          : finish_backward<Coarse>(state, slot, chunk, reads);
  }

  // The same for a dO of zero.
  template <typename AnyState>
  static HW_DEVICE void carry(AnyState& state, Slot<Rule>& slot, int chunk) {
    if (slot.care.split) return backward(state, slot, chunk);
    const KeyScales& scales = slot.factors.scales;
    Fragment reads[1];
    state.start_reads(reads, slot, Rule::kToEnd);
    state.template decay<Rule::kToEnd>(reads, slot, false);
    const PerColumn k_scale = scales.k.load(), write = scales.write.load();
    const Right solved = load_transposed<Right>(slot.mixers[0].matrices.high);
    finish_products(reads);

    Fragment dv = reads[0] * write;
    multiply(dv, narrow(dv), solved);
    const Left d_read = narrow(generate([&](int i) { return -k_scale[i] * dv[i]; }));
    state.begin_writes();
    state.add_error_reads(d_read, slot);
    commit_products();
    state.stage_output(slot, dv);
    state.emit_output(slot, chunk);
    state.finish_writes();
  }

 private:
  using T = typename Rule::Element;
  static constexpr bool kRoundsKeys = Rule::kLow < Rule::kStrips;  // and so has their remainders

  template <typename Precision, typename AnyState>
  static HW_DEVICE void finish_forward(AnyState& state, Slot<Rule>& slot, int chunk, Fragment (&reads)[2]) {
    const KeyScales& scales = slot.factors.scales;
    state.template decay<kOperandA>(reads, slot, Precision::kSplit && slot.care.thorough);
    const Left given = state.load_input(slot);
    const PerColumn k_scale = scales.k.load();
    finish_products(reads);

    const Fragment v = widen<T>(given);
    Fragment errors = generate([&](int i) { return v[i] - k_scale[i] * reads[0][i]; });
    const auto residual = Precision::round(errors);
    const auto& solved = Precision::part(slot.mixers[0].matrices);
    multiply(errors, residual, state.load_mixer(solved, 0));
    Fragment o = reads[1] * scales.q.load();
    multiply(o, residual, state.load_mixer(solved, kChunk));
    const auto update = Precision::round(errors * scales.write.load());
    state.stage_output(slot, o);
    if (Precision::kSplit && state.gives_weights()) errors = o;  // whose remainder is wanted instead

    state.begin_writes();
    state.add_writes(update, slot, Rule::kToEnd);
    if constexpr (Precision::kSplit && kRoundsKeys) state.add_writes(update.high, slot, Rule::kLow);
    commit_products();
    state.emit_output(slot, chunk);
    state.template emit_errors<Precision>(slot, errors, chunk);
    state.finish_writes();
  }

  template <typename Precision, typename AnyState>
  static HW_DEVICE void finish_backward(AnyState& state, Slot<Rule>& slot, int chunk, Fragment (&reads)[1]) {
    const KeyScales& scales = slot.factors.scales;
    state.template decay<Rule::kToEnd>(reads, slot, Precision::kSplit && slot.care.thorough);
    const Left d_o = state.load_input(slot);
    finish_products(reads);

    Fragment dv = reads[0] * scales.write.load();
    const auto& solved = Precision::part(slot.mixers[0].matrices);
    multiply(dv, Precision::round(dv), load_transposed<Right>(solved));
    multiply(dv, as_bf16<T>(d_o), load_transposed<Right>(solved, kChunk));
    const auto d_output = Precision::round(as_seen_later<T, Precision>(d_o) * scales.q.load());
    const PerColumn k_scale = scales.k.load();
    const auto d_read = Precision::round(generate([&](int i) { return -k_scale[i] * dv[i]; }));
    state.stage_output(slot, dv);

    state.begin_writes();
    state.add_writes(d_output, slot, kOperandQ);
    state.add_error_reads(d_read, slot);
    commit_products();
    state.emit_output(slot, chunk);
    // The gradient kernel reads dV as T, and rounds that to bf16.
    if constexpr (Precision::kSplit)
      state.emit_remainder(slot, dv, state.gives_weights() ? narrow(dv) : as_bf16<T>(narrow<T>(dv)), chunk);
    state.finish_writes();
  }
};

}  // namespace headwater::delta::cuda::chunked
