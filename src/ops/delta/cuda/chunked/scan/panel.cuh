// For rules with a decay in each channel: one warp applies it to a panel, and adds the panel's share to the
// chunk's scores.
#pragma once

#include "ops/delta/cuda/chunked/scan/log_decays.cuh"

namespace headwater::delta::cuda::chunked {

// Which strips of a panel hold what. Two vectors read the state, a and q, and one or two write to it.
template <int kWriterCount>
struct PanelLayout {
  static constexpr int kWriters = kWriterCount;
  static constexpr int kLag = kWriters - 1;  // DPLR's a reads the state before its own token's decay
  static constexpr int kOperands = 2 * kWriters;
  static constexpr int kStrips = 2 + 2 * kWriters;

  static constexpr int kRawWriters = kOperands - 2;  // KDA's k both reads and writes
  static constexpr int kToEnd = 2;                   // the writers, decayed to the chunk's end
  static constexpr int kLow = kToEnd + kWriters;     // for a split chunk, their remainders
  static constexpr int kSpare = kOperands;           // two strips, where the raw gate arrives

  // There is a strip of scratch for each writer, and a level of the tree takes two. With only one, it takes
  // the spare strips, and G waits in registers.
  static constexpr bool kEvicts = kWriters < 2;
};

// Each reader's products with each writer, decayed from token j to token i. Only the part below the diagonal
// means anything.
template <int kWriters>
struct Scores {
  Fragment a[kWriters], q[kWriters];

  HW_DEVICE void add(const Strip* readers, const Strip* writers) {
#pragma unroll
    for (int channel = 0; channel < kPanel; channel += kFragmentSize) {
      const Left a_rows = load<Left>(readers[kOperandA], 0, channel);
      const Left q_rows = load<Left>(readers[kOperandQ], 0, channel);
#pragma unroll
      for (int w = 0; w < kWriters; ++w) {
        const Right columns = load<Right>(writers[w], 0, channel);
        multiply(a[w], a_rows, columns);
        multiply(q[w], q_rows, columns);
      }
    }
  }
};

// At one level of the tree a token either reads or writes. So two strips take a and q of the right
// halves and the writers of the left halves, each times its factor. The panel is still raw.
template <typename T, typename Layout, int kHalf>
HW_DEVICE void apply_tree_factors(const Strip* panel, Run (&g)[kRuns], Strip* level, bool key_rate) {
  const auto scaled = [&](std::uint32_t pair, int token, int anchor) {
    if (token == anchor) return as_bf16<T>(pair);
    const float2 here = g[token / kRun][token % kRun], there = g[anchor / kRun][anchor % kRun];
    return narrow_pair(unpack<T>(pair) * power_of_two(token > anchor ? here - there : there - here));
  };
#pragma unroll
  for (int first = 0; first < kChunk; first += kRun) {
    if constexpr (!Layout::kEvicts) {  // Each run is read when it is first needed, if only for an anchor.
      const bool early = kHalf == kChunk / 2 && first <= kRun;
      if (early && first == 0) g[1] = parked(panel + Layout::kSpare, kRun);
      if (!early || first == 0) g[first / kRun] = parked(panel + Layout::kSpare, first);
    }
    const int raw =
        Layout::kRawWriters != 0 && ((first + lane_id() / 8) & kHalf) == 0 ? Layout::kRawWriters : 0;
    Matrices x = load_rows(panel[raw], first);
    Matrices y = load_rows(panel[raw + 1], first);
    if (key_rate) {
      const Matrices b = multiply_elements<T>(x, load_rows(panel[kOperandA], first));
#pragma unroll
      for (int i = 0; i < kRun; ++i) x.x[i] = ((first + i) & kHalf) != 0 ? negate_pair(x.x[i]) : b.x[i];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int t = first + i;
      const int anchor = tree_anchor(t, kHalf);
      x.x[i] = scaled(x.x[i], t > anchor ? t - Layout::kLag : t, anchor);
      y.x[i] = t > anchor || Layout::kWriters == 2 ? scaled(y.x[i], t, anchor) : 0;
    }
    store_rows(x, level[0], first);
    store_rows(y, level[1], first);
  }
}

template <typename T, typename Layout>
HW_DEVICE void add_tree_scores(Scores<Layout::kWriters>& scores, Strip* panel, Strip* scratch,
                               bool key_rate) {
  Strip* const spare = panel + Layout::kSpare;
  Strip* const level = Layout::kEvicts ? spare : scratch;
  Run g[kRuns];
  if constexpr (Layout::kEvicts) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) g[run] = parked(spare, run * kRun);
  }
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    __syncwarp();  // all have read what is overwritten
    if constexpr (Layout::kEvicts) {
      // Or the compiler keeps all levels' factors in registers at once.
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        float2& x = g[t / kRun][t % kRun];
        x = {opaque(x.x), opaque(x.y)};
      }
    }
    switch (half) {
      case 1:
        apply_tree_factors<T, Layout, 1>(panel, g, level, key_rate);
        break;
      case 2:
        apply_tree_factors<T, Layout, 2>(panel, g, level, key_rate);
        break;
      case 4:
        apply_tree_factors<T, Layout, 4>(panel, g, level, key_rate);
        break;
      default:
        apply_tree_factors<T, Layout, 8>(panel, g, level, key_rate);
    }
    __syncwarp();
#pragma unroll
    for (int w = 0; w < Layout::kWriters; ++w) {
      Scores<1> products;
      products.add(level, level + w);
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) {
        if (meet_at_level(Fragment::row(i), Fragment::column(i), half)) {
          scores.a[w][i] += products.a[0][i];
          scores.q[w][i] += products.q[0][i];
        }
      }
    }
  }
  __syncwarp();
  if constexpr (Layout::kEvicts) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) park(g[run], spare, run * kRun);
    __syncwarp();
  }
}

// Leaves the readers times 2^G and the writers times 2^(G[last] - G), and in the scratch the writers times
// 2^-G.
template <typename T, typename Layout, typename Precision, bool kKeyRate>
HW_DEVICE void apply_decays(Strip* panel, Strip* scratch, float2 total) {
  constexpr int kWriters = Layout::kWriters;
  constexpr int kResults = Precision::kSplit ? Layout::kStrips : Layout::kLow;
  const float2 undo_total = power_of_two(float2{} - total);
  float2 previous{1.0F, 1.0F};
#pragma unroll 1
  for (int first = 0; first < kChunk; first += kRun) {
    const Run g = parked(panel + Layout::kSpare, first);
    Matrices raw[Layout::kOperands], results[Layout::kStrips], undone[kWriters];
#pragma unroll
    for (int n = 0; n < Layout::kOperands; ++n) raw[n] = load_rows(panel[n], first);
    __syncwarp();  // all have read what is overwritten
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto own = [&](int n) {
        const float2 x = unpack<T>(raw[n].x[i]);
        if (kKeyRate && n == kOperandA) return float2{-x.x, -x.y};
        return kKeyRate && n == kOperandB ? x * unpack<T>(raw[kOperandA].x[i]) : x;
      };
      const float2 from_start = power_of_two(g[i]);
      const float2 to_end = power_of_two(total - g[i]);
      results[kOperandA].x[i] = narrow_pair(own(kOperandA) * (Layout::kLag == 0 ? from_start : previous));
      results[kOperandQ].x[i] = narrow_pair(own(kOperandQ) * from_start);
      previous = from_start;
#pragma unroll
      for (int w = 0; w < kWriters; ++w) {
        const float2 decayed = own(Layout::kRawWriters + w) * to_end;
        results[Layout::kToEnd + w].x[i] = narrow_pair(decayed);
        results[Layout::kLow + w].x[i] = narrow_pair(decayed - unpack<bf16>(narrow_pair(decayed)));
        undone[w].x[i] = narrow_pair(decayed * undo_total);
      }
    }
#pragma unroll
    for (int n = 0; n < kResults; ++n) store_rows(results[n], panel[n], first);
#pragma unroll
    for (int w = 0; w < kWriters; ++w) store_rows(undone[w], scratch[w], first);
  }
  __syncwarp();
}

// With G parked, and `total` its last. It also sets the panel's decay over the whole chunk.
template <typename Rule>
HW_DEVICE void prepare_panel(Slot<Rule>& slot, int index, Scores<Rule::kWriters>& scores, float2 total,
                             int length, bool split, bool key_rate = false) {
  using T = typename Rule::Element;
  using Layout = PanelLayout<Rule::kWriters>;
  Strip* const panel = slot.panels[index];
  Strip* const scratch = &slot.mixers[0].scratch;  // a strip for each writer
  if (length < kChunk) total = stop_decay_at(panel + Layout::kSpare, length);
  reinterpret_cast<float2&>(slot.factors.decay.at(index * kPanel + 2 * lane_id())) = power_of_two(total);

  const bool mild = __all_sync(kAllLanes, fminf(total.x, total.y) > kMildest);
  if (!mild) add_tree_scores<T, Layout>(scores, panel, scratch, key_rate);
  const auto apply = [&]<bool kKeyRate>() {
    split ? apply_decays<T, Layout, Fine, kKeyRate>(panel, scratch, total)
          : apply_decays<T, Layout, Coarse, kKeyRate>(panel, scratch, total);
  };
  key_rate ? apply.template operator()<true>() : apply.template operator()<false>();
  if (mild) scores.add(panel, scratch);
  __syncwarp();  // all have read the scratch
}

}  // namespace headwater::delta::cuda::chunked
