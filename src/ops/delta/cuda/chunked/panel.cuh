// One warp applies the decay to a panel's q and k, and adds the panel's share to the chunk's scores.
//
// A lane takes two channels through all 16 tokens, so the sum of the log decays needs no shuffle. It goes
// four tokens at a time, with G in shared memory between the passes: unrolled, the scan outgrows the
// instruction cache.
#pragma once

#include <array>

#include "ops/delta/cuda/chunked/slot.cuh"

namespace headwater::delta::cuda::chunked {

// k[i] . k[j] and q[i] . k[j], decayed from j to i. Only the part below the diagonal means anything.
struct Scores {
  Fragment kk, qk;

  HW_DEVICE void add(const Strip& k_rows, const Strip& q_rows, const Strip& k_columns) {
#pragma unroll
    for (int channel = 0; channel < kPanel; channel += kFragmentSize) {
      const Right columns = load<Right>(k_columns, 0, channel);
      multiply(kk, load<Left>(k_rows, 0, channel), columns);
      multiply(qk, load<Left>(q_rows, 0, channel), columns);
    }
  }
};

HW_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
HW_DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
HW_DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
HW_DEVICE float2 power_of_two(float2 a) { return {exp2_fast(a.x), exp2_fast(a.y)}; }
HW_DEVICE std::uint32_t narrow_pair(float2 a) { return pack<bf16>(a.x, a.y); }

// The lane's two channels of four tokens.
inline constexpr int kRun = 4;
using Run = std::array<float2, kRun>;

template <typename T>
HW_DEVICE Run widen_run(const Matrices& rows) {
  return {unpack<T>(rows.x[0]), unpack<T>(rows.x[1]), unpack<T>(rows.x[2]), unpack<T>(rows.x[3])};
}

HW_DEVICE Run read_gate(Panel& panel, DType dtype, int first) {
  if (dtype == DType::kBFloat16) return widen_run<bf16>(load_rows(panel.gate(), first));
  if (dtype == DType::kFloat16) return widen_run<fp16>(load_rows(panel.gate(), first));
  const WideStrip& half = panel.wide_gate(lane_id() / 16);
  const auto at = [&](int i) {
    return reinterpret_cast<const float2*>(&half.piece(first, 0, i, lane_id() % 16 / 2))[lane_id() % 2];
  };
  return {at(0), at(1), at(2), at(3)};
}

// G waits where the same tokens' raw gate was, a channel in each of the two strips.
HW_DEVICE void park(const Run& g, Panel& panel, int first) {
  Matrices even, odd;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    even.x[i] = __float_as_uint(g[i].x);
    odd.x[i] = __float_as_uint(g[i].y);
  }
  store_rows(even, panel.k_to_end, first);
  store_rows(odd, panel.scratch, first);
}

HW_DEVICE Run parked(const Panel& panel, int first) {
  const Matrices even = load_rows(panel.k_to_end, first);
  const Matrices odd = load_rows(panel.scratch, first);
  const auto at = [&](int i) { return float2{__uint_as_float(even.x[i]), __uint_as_float(odd.x[i])}; };
  return {at(0), at(1), at(2), at(3)};
}

// Parks G, and returns its last. Tokens past the end do not decay.
HW_DEVICE float2 sum_log_decays(Panel& panel, const Problem& problem, const ChannelGate* channels,
                                int length) {
  const ChannelGate even = channels[0];
  const ChannelGate odd = channels[1];
  float2 sum{};
  with_gate_form(problem.gate.form, [&](GateForm form) {
#pragma unroll 1
    for (int first = 0; first < kChunk; first += kRun) {
      Run g = read_gate(panel, problem.g.dtype, first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float2 bits{even(form, g[i].x).bits, odd(form, g[i].y).bits};
        if (first + i < length) sum = sum + bits;
        g[i] = sum;
      }
      __syncwarp();  // all have read the raw gate
      park(g, panel, first);
    }
  });
  __syncwarp();
  return sum;
}

// Leaves k in the scratch and q in k_to_end, each times its factor at one level of the tree. Both are still
// raw.
template <typename T, int kHalf>
HW_DEVICE void apply_tree_factors(Panel& panel, const Run (&g)[kChunk / kRun]) {
  const auto g_at = [&](int token) { return g[token / kRun][token % kRun]; };
#pragma unroll
  for (int first = 0; first < kChunk; first += kRun) {
    Matrices k = load_rows(panel.k, first);
    Matrices q = load_rows(panel.q, first);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int t = first + i;
      const int anchor = tree_anchor(t, kHalf);
      const float2 factor = t == anchor
                                ? float2{1.0F, 1.0F}
                                : power_of_two(t > anchor ? g_at(t) - g_at(anchor) : g_at(anchor) - g_at(t));
      k.x[i] = narrow_pair(unpack<T>(k.x[i]) * factor);
      q.x[i] = t > anchor ? narrow_pair(unpack<T>(q.x[i]) * factor) : 0;
    }
    store_rows(k, panel.scratch, first);
    store_rows(q, panel.k_to_end, first);
  }
}

// It needs G's strips, so G is in registers meanwhile.
template <typename T>
HW_DEVICE void add_tree_scores(Scores& scores, Panel& panel) {
  Run g[kChunk / kRun];
#pragma unroll
  for (int first = 0; first < kChunk; first += kRun) g[first / kRun] = parked(panel, first);
  __syncwarp();
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    // Or the compiler keeps all levels' factors in registers at once.
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float2& x = g[t / kRun][t % kRun];
      x = {opaque(x.x), opaque(x.y)};
    }
    switch (half) {
      case 1:
        apply_tree_factors<T, 1>(panel, g);
        break;
      case 2:
        apply_tree_factors<T, 2>(panel, g);
        break;
      case 4:
        apply_tree_factors<T, 4>(panel, g);
        break;
      default:
        apply_tree_factors<T, 8>(panel, g);
    }
    __syncwarp();
    Scores level;
    level.add(panel.scratch, panel.k_to_end, panel.scratch);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      if (meet_at_level(Fragment::row(i), Fragment::column(i), half)) {
        scores.kk[i] += level.kk[i];
        scores.qk[i] += level.qk[i];
      }
    }
  }
#pragma unroll
  for (int first = 0; first < kChunk; first += kRun) park(g[first / kRun], panel, first);
  __syncwarp();
}

// Leaves Kh = k 2^G, Qh = q 2^G and Kw = k 2^(G[last] - G). If the decay is mild, it also adds the scores,
// with k 2^-G for the columns.
template <typename T, typename Precision>
HW_DEVICE void apply_decays(Panel& panel, Scores& scores, float2 total, bool mild) {
  const float2 undo_total = power_of_two(float2{} - total);
  Matrices remainders[kChunk / kRun];
#pragma unroll(Precision::kSplit ? kChunk / kRun : 1)
  for (int first = 0; first < kChunk; first += kRun) {
    const Run g = parked(panel, first);
    Matrices k = load_rows(panel.k, first);
    Matrices q = load_rows(panel.q, first);
    Matrices k_to_end, k_undone;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float2 from_start = power_of_two(g[i]);
      const float2 key = unpack<T>(k.x[i]);
      const float2 key_to_end = key * power_of_two(total - g[i]);
      k.x[i] = narrow_pair(key * from_start);
      q.x[i] = narrow_pair(unpack<T>(q.x[i]) * from_start);
      k_to_end.x[i] = narrow_pair(key_to_end);
      k_undone.x[i] = narrow_pair(key_to_end * undo_total);
      if constexpr (Precision::kSplit) {
        remainders[first / kRun].x[i] = narrow_pair(key_to_end - unpack<bf16>(k_to_end.x[i]));
      }
    }
    __syncwarp();  // all have read what is overwritten
    store_rows(k, panel.k, first);
    store_rows(q, panel.q, first);
    store_rows(k_to_end, panel.k_to_end, first);
    store_rows(k_undone, panel.scratch, first);
  }
  __syncwarp();
  if (mild) scores.add(panel.k, panel.q, panel.scratch);
  if constexpr (Precision::kSplit) {
    __syncwarp();  // the scratch has been read
#pragma unroll
    for (int first = 0; first < kChunk; first += kRun) {
      store_rows(remainders[first / kRun], panel.scratch, first);
    }
  }
}

// Returns the decay of the lane's two channels over the whole chunk.
template <typename T>
HW_DEVICE float2 prepare_panel(Panel& panel, Scores& scores, const Problem& problem,
                               const ChannelGate* channels, int length, bool delicate) {
  const float2 total = sum_log_decays(panel, problem, channels, length);
  const bool mild = __all_sync(kAllLanes, fminf(total.x, total.y) > kMildest);
  if (!mild) add_tree_scores<T>(scores, panel);
  delicate ? apply_decays<T, Fine>(panel, scores, total, mild)
           : apply_decays<T, Coarse>(panel, scores, total, mild);
  return power_of_two(total);
}

}  // namespace headwater::delta::cuda::chunked
