// Everything about a chunk that does not depend on the state, by one warp.
//
// q and k go to the tensor cores unnormalised, so rounding them to bf16 once is the only rounding. Their
// scales rq and r, and c = beta r, are applied in fp32 to the small matrices:
//
//   L[i, j] = r[i] kk[i, j] c[j] for j < i        M[i, j] = qk[i, j] c[j] for j <= i
//   T = (I + L)^-1                                W = M T
#pragma once

#include "ops/delta/cuda/chunked/panel.cuh"
#include "ops/delta/cuda/chunked/solve.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T, int kPanels, int kGroups>
class Preparer {
 public:
  using Table = GateTable<kPanels * kPanel>;

  HW_DEVICE Preparer(const ScanParams& params, const Job& job, const Table& table,
                     Slot<kPanels, kGroups>& slot)
      : params_(params), problem_(params.problem), job_(job), table_(table), slot_(slot) {}

  // Raw, for the lane's two rows. It is the one input that goes straight to registers.
  HW_DEVICE PerRow load_beta(const Span& tokens) const {
    PerRow raw;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (token_of(r) < tokens.length) {
        raw.x[r] = load_float(problem_.beta,
                              problem_.beta.offset(tokens.batch, tokens.begin + token_of(r), job_.head));
      }
    }
    return raw;
  }

  HW_DEVICE void prepare(const Span& tokens, const PerRow& beta) {
    const PerRow own_score = write_scales(tokens, beta);

    Scores scores;
#pragma unroll 1
    for (int p = 0; p < kPanels; ++p) {
      const int channel = p * kPanel + 2 * lane_id();
      reinterpret_cast<float2&>(slot_.decay.at(channel)) = prepare_panel<T>(
          slot_.panels[p], scores, problem_, table_, channel, static_cast<int>(tokens.length));
    }
    __syncwarp();  // the scratch is free again
    solve_chunk(scores, own_score);
    publish_strips();
  }

 private:
  static HW_DEVICE int token_of(int row_slot) { return lane_id() / 4 + 8 * row_slot; }

  // Returns each token's q . k. All three dot products are diagonals of products of the raw tiles.
  HW_DEVICE PerRow write_scales(const Span& tokens, const PerRow& beta) {
    Fragment kk, qq, qk;
#pragma unroll
    for (int channel = 0; channel < kPanels * kPanel; channel += kFragmentSize) {
      const Panel& panel = slot_.panels[channel / kPanel];
      const Left k = load<Left>(panel.k, 0, channel % kPanel);
      const Left q = load<Left>(panel.q, 0, channel % kPanel);
      const Right k_columns = load<Right>(panel.k, 0, channel % kPanel);
      multiply<T>(kk, k, k_columns);
      multiply<T>(qk, q, k_columns);
      multiply<T>(qq, q, load<Right>(panel.q, 0, channel % kPanel));
    }
    const auto inverse_norm = [&](float square) {
      return problem_.qk_l2norm ? rsqrtf(square + kL2NormEpsilon) : 1.0F;
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = token_of(r);
      const float k_scale = inverse_norm(diagonal(kk).x[r]);
      const float q_scale = inverse_norm(diagonal(qq).x[r]) * problem_.scale;
      if (holds_diagonal()) {
        slot_.k_scale.at(token) = k_scale;
        slot_.q_scale.at(token) = q_scale;
        slot_.write_scale.at(token) = k_scale * activate_beta(beta.x[r], problem_.beta_activation);
        if (params_.scales.data != nullptr && job_.first_value == 0 && token < tokens.length) {
          params_.scales.at(tokens.batch, tokens.begin + token, job_.head) = {q_scale, k_scale};
        }
      }
    }
    return diagonal(qk);
  }

  // Selects, because what lies above the diagonal may be infinite.
  HW_DEVICE void solve_chunk(const Scores& scores, const PerRow& own_score) {
    const PerRow k_scale{{slot_.k_scale.at(token_of(0)), slot_.k_scale.at(token_of(1))}};
    const PerColumn write_scale = slot_.write_scale.load();
    const Fragment minus_l = generate([&](int i) {
      return Fragment::column(i) < Fragment::row(i) ? -k_scale[i] * scores.kk[i] * write_scale[i] : 0.0F;
    });
    const Fragment m = generate([&](int i) {
      const float score = Fragment::column(i) == Fragment::row(i) ? own_score[i] : scores.qk[i];
      return Fragment::column(i) <= Fragment::row(i) ? score * write_scale[i] : 0.0F;
    });
    solve(minus_l, m, reinterpret_cast<System&>(slot_.panels[0].scratch), slot_.solved);
  }

  const ScanParams& params_;
  const Problem& problem_;
  const Job& job_;
  const Table& table_;
  Slot<kPanels, kGroups>& slot_;
};

}  // namespace headwater::delta::cuda::chunked
