// One warp puts a DPLR chunk's decay into a panel, and adds the panel's share to the chunk's scores.
//
// KDA's way, with everything in registers, is a fifth slower here: four scores and two writers leave too few.
#pragma once

#include "ops/delta/cuda/chunked/scan/dplr_decays.cuh"

namespace headwater::delta::cuda::chunked {

// Which strips of a panel hold what, after a and q.
struct DplrLayout {
  static constexpr int kWriters = 2;
  static constexpr int kOperands = 4;
  static constexpr int kStrips = 7;
  static constexpr bool kBoundByStep = false;

  static constexpr int kGate = 4;           // two strips, where the raw gate arrives and G waits
  static constexpr int kToEnd = kOperandB;  // b and k, decayed to the chunk's end
  static constexpr int kLow = 4;            // for a split chunk, their remainders
  static constexpr int kReaderLow = 6;      // and a's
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

using DplrScores = Scores<DplrLayout::kWriters>;

// At one level of the tree a token either reads or writes. So two strips take a and q of the right
// halves and the writers of the left halves, each times its factor. The panel is still raw.
template <typename T, int kHalf>
HW_DEVICE void apply_tree_factors(const Strip* panel, Strip* level, bool key_rate) {
  Run g[kRuns];
  const auto scaled = [&](std::uint32_t pair, int token, int anchor) {
    if (token == anchor) return as_bf16<T>(pair);
    const float2 here = g[token / kRun][token % kRun], there = g[anchor / kRun][anchor % kRun];
    return narrow_pair(unpack<T>(pair) * power_of_two(token > anchor ? here - there : there - here));
  };
#pragma unroll
  for (int first = 0; first < kChunk; first += kRun) {
    // Each run of G is read when it is first needed, if only for an anchor.
    const bool early = kHalf == kChunk / 2 && first <= kRun;
    if (early && first == 0) g[1] = parked(panel + DplrLayout::kGate, kRun);
    if (!early || first == 0) g[first / kRun] = parked(panel + DplrLayout::kGate, first);
    const int raw = ((first + lane_id() / 8) & kHalf) == 0 ? kOperandB : kOperandA;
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
      x.x[i] = scaled(x.x[i], t > anchor ? t - 1 : t, anchor);  // a reads before its own token's decay
      y.x[i] = scaled(y.x[i], t, anchor);
    }
    store_rows(x, level[0], first);
    store_rows(y, level[1], first);
  }
}

template <typename T>
HW_DEVICE void add_tree_scores(DplrScores& scores, const Strip* panel, Strip* level, bool key_rate) {
#pragma unroll 1
  for (int half = 1; half < kChunk; half *= 2) {
    __syncwarp();  // all have read what is overwritten
    switch (half) {
      case 1:
        apply_tree_factors<T, 1>(panel, level, key_rate);
        break;
      case 2:
        apply_tree_factors<T, 2>(panel, level, key_rate);
        break;
      case 4:
        apply_tree_factors<T, 4>(panel, level, key_rate);
        break;
      default:
        apply_tree_factors<T, 8>(panel, level, key_rate);
    }
    __syncwarp();
#pragma unroll
    for (int w = 0; w < DplrLayout::kWriters; ++w) {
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
}

// Leaves the readers times 2^G and the writers times 2^(G[last] - G), and in the scratch the writers times
// 2^-G.
template <typename T, typename Precision, bool kKeyRate>
HW_DEVICE void apply_decays(Strip* panel, Strip* scratch, float2 total) {
  using Layout = DplrLayout;
  constexpr int kWriters = Layout::kWriters;
  constexpr int kResults = Precision::kSplit ? Layout::kStrips : Layout::kLow;
  const float2 undo_total = power_of_two(float2{} - total);
  float2 previous{1.0F, 1.0F};
#pragma unroll 1
  for (int first = 0; first < kChunk; first += kRun) {
    const Run g = parked(panel + Layout::kGate, first);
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
      const auto set = [&](int high, int low, float2 x) {
        results[high].x[i] = narrow_pair(x);
        results[low].x[i] = narrow_pair(x - unpack<bf16>(narrow_pair(x)));
      };
      set(kOperandA, Layout::kReaderLow, own(kOperandA) * previous);
      results[kOperandQ].x[i] = narrow_pair(own(kOperandQ) * from_start);
      previous = from_start;
#pragma unroll
      for (int w = 0; w < kWriters; ++w) {
        const float2 decayed = own(kOperandB + w) * to_end;
        set(Layout::kToEnd + w, Layout::kLow + w, decayed);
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

// From the split strips of a mild panel, which apply_decays() has left.
template <typename Rule>
HW_DEVICE void add_split_scores(DplrScores& scores, const Slot<Rule>& slot, int index) {
  const Strip* const panel = slot.panels[index];
#pragma unroll 1
  for (int channel = 0; channel < kPanel; channel += kFragmentSize) {
    const auto split = [&](int high, int low) {
      return Split<Left>{load<Left>(panel[high], 0, channel), load<Left>(panel[low], 0, channel)};
    };
    const PerColumn decay = slot.factors.decay.load(index * kPanel + channel);
#pragma unroll
    for (int w = 0; w < Rule::kWriters; ++w) {
      const Fragment to_end = widen(split(Rule::kToEnd + w, Rule::kLow + w));
      const Split<Left> undone =
          Fine::round(generate([&](int i) { return __fdividef(to_end[i], decay[i]); }));
      const Split<Right> columns{as_right(undone.high), as_right(undone.low)};
      multiply(scores.a[w], split(kOperandA, Rule::kReaderLow), columns);
      multiply(scores.q[w], load<Left>(panel[kOperandQ], 0, channel), columns);
    }
  }
}

// With G parked, and `total` its last. It also sets the panel's decay over the whole chunk.
template <typename Rule>
HW_DEVICE void prepare_panel(Slot<Rule>& slot, int index, DplrScores& scores, float2 total, int length,
                             Care care, bool key_rate) {
  using T = typename Rule::Element;
  Strip* const panel = slot.panels[index];
  Strip* const scratch = &slot.mixers[0].scratch;  // a strip for each writer
  if (length < kChunk) total = stop_decay_at(panel + Rule::kGate, length);
  reinterpret_cast<float2&>(slot.factors.decay.at(index * kPanel + 2 * lane_id())) = power_of_two(total);

  const bool mild = is_mild(fminf(total.x, total.y));
  if (!mild) add_tree_scores<T>(scores, panel, scratch, key_rate);
  const auto apply = [&]<bool kKeyRate>() {
    care.split ? apply_decays<T, Fine, kKeyRate>(panel, scratch, total)
               : apply_decays<T, Coarse, kKeyRate>(panel, scratch, total);
  };
  key_rate ? apply.template operator()<true>() : apply.template operator()<false>();
  if (mild) care.thorough ? add_split_scores(scores, slot, index) : scores.add(panel, scratch);
  __syncwarp();  // all have read the scratch
}

}  // namespace headwater::delta::cuda::chunked
