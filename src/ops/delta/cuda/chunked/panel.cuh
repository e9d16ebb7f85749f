// One warp applies the decay to a panel's q and k, and adds the panel's share to the chunk's scores.
//
// A lane takes two channels through all 16 tokens, so the sum of the log decays needs no shuffle.
#pragma once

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

using LogDecays = float2[kChunk];

HW_DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
HW_DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
HW_DEVICE float2 power_of_two(float2 a) { return {exp2_fast(a.x), exp2_fast(a.y)}; }
HW_DEVICE std::uint32_t narrow_pair(float2 a) { return pack<bf16>(a.x, a.y); }

template <typename G>
HW_DEVICE void read_half_gate(const Strip& gate, LogDecays& raw) {
#pragma unroll
  for (int first = 0; first < kChunk; first += 4) {
    const Matrices rows = load_rows(gate, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) raw[first + i] = unpack<G>(rows.x[i]);
  }
}

HW_DEVICE void read_gate(Panel& panel, DType dtype, LogDecays& raw) {
  if (dtype == DType::kBFloat16) {
    read_half_gate<bf16>(panel.gate(), raw);
  } else if (dtype == DType::kFloat16) {
    read_half_gate<fp16>(panel.gate(), raw);
  } else {
    const WideStrip& half = panel.wide_gate(lane_id() / 16);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      raw[t] = reinterpret_cast<const float2*>(&half.piece(t, 0, 0, lane_id() % 16 / 2))[lane_id() % 2];
    }
  }
  __syncwarp();  // the gate's place is written next
}

// From the raw gate to G, in place. Tokens past the end do not decay.
HW_DEVICE void sum_log_decays(LogDecays& g, GateForm gate_form, const ChannelGate* channels, int length) {
  const ChannelGate first = channels[0];
  const ChannelGate second = channels[1];
  with_gate_form(gate_form, [&](GateForm form) {
#pragma unroll
    for (float2& x : g) x = {first(form, x.x).bits, second(form, x.y).bits};
  });
  if (length < kChunk) {
#pragma unroll
    for (int t = 1; t < kChunk; ++t) g[t] = t < length ? g[t] : float2{};
  }
#pragma unroll
  for (int t = 1; t < kChunk; ++t) g[t] = {g[t - 1].x + g[t].x, g[t - 1].y + g[t].y};
}

// Leaves k in the scratch and q in k_to_end, each times its factor at one level of the tree. Both are still
// raw.
template <typename T, int kHalf>
HW_DEVICE void apply_tree_factors(Panel& panel, const LogDecays& g) {
#pragma unroll
  for (int first = 0; first < kChunk; first += 4) {
    Matrices k = load_rows(panel.k, first);
    Matrices q = load_rows(panel.q, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = first + i;
      const int anchor = tree_anchor(t, kHalf);
      const float2 factor =
          t == anchor ? float2{1.0F, 1.0F} : power_of_two(t > anchor ? g[t] - g[anchor] : g[anchor] - g[t]);
      k.x[i] = narrow_pair(unpack<T>(k.x[i]) * factor);
      q.x[i] = t > anchor ? narrow_pair(unpack<T>(q.x[i]) * factor) : 0;
    }
    store_rows(k, panel.scratch, first);
    store_rows(q, panel.k_to_end, first);
  }
}

template <typename T>
HW_DEVICE void add_tree_scores(Scores& scores, Panel& panel, LogDecays& g) {
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    // Or the compiler keeps all levels' factors in registers at once.
#pragma unroll
    for (float2& x : g) x = {opaque(x.x), opaque(x.y)};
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
}

// Leaves Kh = k 2^G, Qh = q 2^G and Kw = k 2^(G[last] - G). If the decay is mild, it also adds the scores,
// with k 2^-G for the columns.
template <typename T, typename Precision>
HW_DEVICE void apply_decays(Panel& panel, Scores& scores, const LogDecays& g, bool mild) {
  Matrices remainders[kChunk / 4];
  const float2 total = g[kChunk - 1];
  const float2 undo_total = power_of_two(float2{} - total);
#pragma unroll
  for (int first = 0; first < kChunk; first += 4) {
    Matrices k = load_rows(panel.k, first);
    Matrices q = load_rows(panel.q, first);
    Matrices k_to_end, k_undone;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 from_start = power_of_two(g[first + i]);
      const float2 key = unpack<T>(k.x[i]);
      const float2 key_to_end = key * power_of_two(total - g[first + i]);
      k.x[i] = narrow_pair(key * from_start);
      q.x[i] = narrow_pair(unpack<T>(q.x[i]) * from_start);
      k_to_end.x[i] = narrow_pair(key_to_end);
      k_undone.x[i] = narrow_pair(key_to_end * undo_total);
      remainders[first / 4].x[i] = narrow_pair(key_to_end - unpack<bf16>(k_to_end.x[i]));
    }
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
    for (int first = 0; first < kChunk; first += 4) {
      store_rows(remainders[first / 4], panel.scratch, first);
    }
  }
}

// Returns the decay of the lane's two channels over the whole chunk.
template <typename T>
HW_DEVICE float2 prepare_panel(Panel& panel, Scores& scores, const Problem& problem,
                               const ChannelGate* channels, int length, bool delicate) {
  LogDecays g;
  read_gate(panel, problem.g.dtype, g);
  sum_log_decays(g, problem.gate.form, channels, length);
  const float2 total = g[kChunk - 1];
  const bool mild = __all_sync(kAllLanes, fminf(total.x, total.y) > kMildest);
  if (!mild) add_tree_scores<T>(scores, panel, g);
  delicate ? apply_decays<T, Fine>(panel, scores, g, mild) : apply_decays<T, Coarse>(panel, scores, g, mild);
  return power_of_two(total);
}

}  // namespace headwater::delta::cuda::chunked
