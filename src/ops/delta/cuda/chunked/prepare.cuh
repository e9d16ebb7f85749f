// Everything about a chunk that does not depend on the state, by one warp.
//
// q and k go to the tensor cores unnormalised, so rounding them to bf16 once is the only rounding. Their
// scales rq and r, and c = beta r, are applied in fp32 to the small matrices:
//
//   L[i, j] = r[i] kk[i, j] c[j] for j < i        M[i, j] = qk[i, j] c[j] for j <= i
//   T = (I + L)^-1                                W = M T
//
// A large L means that the chunk's tokens undo one another's writes, as alike keys do. Sums over the tokens
// then cancel, and bf16 operands are too coarse. Such a chunk is called delicate, and gets split operands.
#pragma once

#include "cuda/fetch.cuh"
#include "ops/delta/cuda/chunked/panel.cuh"

namespace headwater::delta::cuda::chunked {

// In the sum of L's squares, before decay. Up to here bf16 is as accurate as with random keys, whose sum is
// about 120 beta^2 / K. Equal keys give 120 beta^2.
inline constexpr float kDelicate = 16.0F;

template <typename T, int kPanels, int kGroups>
class Preparer {
 public:
  using Table = GateTable<kPanels * kPanel>;

  HW_DEVICE Preparer(const ScanParams& params, const Job& job, const Table& table,
                     Slot<kPanels, kGroups>& slot)
      : params_(params), problem_(params.problem), job_(job), table_(table), slot_(slot) {}

  // Beta is the one input that goes straight to registers. Lane t takes token t.
  HW_DEVICE Fetched<1> fetch_beta(int step) const {
    return {problem_.beta, problem_.beta.offset(job_.batch, job_.first_token(step) + lane_id(), job_.head), 0,
            lane_id() < job_.length_at(step)};
  }

  HW_DEVICE void prepare(int step, const Fetched<1>& beta) {
    const Span tokens = job_.tokens_at(step);
    const RawProducts raw = multiply_raw();
    write_scales(raw, beta.floats()[0], tokens);
    __syncwarp();
    const bool delicate = is_delicate(raw.kk);
    if (lane_id() == 0) write_flag(delicate, job_.chunk_at(step));

    Scores scores;
#pragma unroll 1
    for (int p = 0; p < kPanels; ++p) {
      const int channel = p * kPanel + 2 * lane_id();
      reinterpret_cast<float2&>(slot_.decay.at(channel)) = prepare_panel<T>(
          slot_.panels[p], scores, problem_, table_.channels + channel, job_.length_at(step), delicate);
    }
    solve(minus_l(scores.kk), m(scores.qk, raw.qk), delicate, slot_.solver);
    publish_strips();
  }

 private:
  struct RawProducts {
    Fragment kk;
    PerRow qq, qk;  // each token's with itself
  };

  HW_DEVICE RawProducts multiply_raw() const {
    Fragment kk, qq, qk;
#pragma unroll 1
    for (const Panel& panel : slot_.panels) {
#pragma unroll
      for (int channel = 0; channel < kPanel; channel += kFragmentSize) {
        const Left k = load<Left>(panel.k, 0, channel);
        const Left q = load<Left>(panel.q, 0, channel);
        const Right k_columns = load<Right>(panel.k, 0, channel);
        multiply<T>(kk, k, k_columns);
        multiply<T>(qk, q, k_columns);
        multiply<T>(qq, q, load<Right>(panel.q, 0, channel));
      }
    }
    return {kk, diagonal(qq), diagonal(qk)};
  }

  HW_DEVICE void write_scales(const RawProducts& raw, float beta, const Span& tokens) {
    const auto inverse_norm = [&](const PerRow& squares) {
      return problem_.qk_l2norm ? rsqrtf(spread_diagonal(squares) + kL2NormEpsilon) : 1.0F;
    };
    const float k_scale = inverse_norm(diagonal(raw.kk));
    const float q_scale = inverse_norm(raw.qq) * problem_.scale;
    const int token = lane_id();
    if (token >= kChunk) return;
    slot_.k_scale.at(token) = k_scale;
    slot_.q_scale.at(token) = q_scale;
    slot_.write_scale.at(token) = k_scale * activate_beta(beta, problem_.beta_activation);
    if (params_.scales.data != nullptr && job_.first_value == 0 && token < tokens.length) {
      params_.scales.at(tokens.batch, tokens.begin + token, job_.head) = {q_scale, k_scale};
    }
  }

  // These two select, because what lies above the diagonal may be infinite.
  HW_DEVICE Fragment minus_l(const Fragment& kk) const {
    const unsigned row = fresh_thread_id() % kWarpSize / 4;
    const PerRow k_scale{{slot_.k_scale.at(row), slot_.k_scale.at(row + 8)}};
    const PerColumn write_scale = slot_.write_scale.load();
    return generate([&](int i) {
      return Fragment::column(i) < Fragment::row(i) ? -k_scale[i] * kk[i] * write_scale[i] : 0.0F;
    });
  }

  HW_DEVICE Fragment m(const Fragment& qk, const PerRow& own) const {
    const PerColumn write_scale = slot_.write_scale.load();
    return generate([&](int i) {
      const float score = Fragment::column(i) == Fragment::row(i) ? own[i] : qk[i];
      return Fragment::column(i) <= Fragment::row(i) ? score * write_scale[i] : 0.0F;
    });
  }

  // The lanes' shares are added in fixed point, for which the warp has one instruction.
  HW_DEVICE bool is_delicate(const Fragment& kk) const {
    constexpr float kUnits = 1024.0F;
    float share = 0.0F;
#pragma unroll
    for (const float x : minus_l(kk).x) share += x * x;
    return sum_over_warp(static_cast<int>(fminf(share, kDelicate) * kUnits)) >=
           static_cast<int>(kDelicate * kUnits);
  }

  HW_DEVICE void write_flag(bool delicate, int chunk) {
    slot_.delicate = delicate;
    if (params_.remainders.flags == nullptr || job_.first_value != 0) return;
    params_.remainders.present(job_.first_block + chunk / kChunksPerBlock,
                               job_.head)[chunk % kChunksPerBlock] = delicate;
  }

  const ScanParams& params_;
  const Problem& problem_;
  const Job& job_;
  const Table& table_;
  Slot<kPanels, kGroups>& slot_;
};

}  // namespace headwater::delta::cuda::chunked
