// One warp puts a KDA chunk's decay into its strips of k and q, and makes the chunk's scores.
//
// It reads each element once, and does all else in registers: shared memory's bandwidth is short. The loop
// over 16 channels at a time stays rolled, or the scan would outgrow the instruction cache.
#pragma once

#include "ops/delta/cuda/chunked/scan/kda_decays.cuh"

namespace headwater::delta::cuda::chunked {

// Which strips of a panel hold what, after k and q.
struct KdaLayout {
  static constexpr int kWriters = 1;
  static constexpr int kOperands = 2;
  static constexpr int kStrips = 4;
  static constexpr bool kBoundByStep = false;

  static constexpr int kGate = 2;             // one or two strips, where the raw gate arrives
  static constexpr int kToEnd = 2;            // k, decayed to the chunk's end
  static constexpr int kLow = 3;              // for a split chunk, its remainder
  static constexpr int kReaderLow = kStrips;  // none: one more strip would cost the spare slot
};

// What the loop branches on. Branches cost it a fifth, so for the usual chunks the caller makes these
// constants.
struct ChunkForm {
  DType gate_dtype;
  int length;
  Care care;
  bool queries;  // whether anything of q is wanted
};

struct KdaScores {
  Fragment kk, qk;           // decayed from token j to token i; the part above the diagonal means nothing
  PerRow own_qk, q_squares;  // the lane's share of each token's q . k and q . q
  PerRow k_squares;          // if thorough, its share of what kk's diagonal would be without rounding
};

template <typename Rule>
class KdaPanels {
 public:
  KdaScores scores;

  // Leaves k and q times 2^G, k times 2^(G[last] - G), and the decay over the whole chunk.
  // to_bits(raw gate, its first channel) gives the magnified log decays.
  template <typename ToBits>
  HW_DEVICE KdaPanels(Slot<Rule>& slot, const ChunkForm& form, ToBits to_bits) : form_(form) {
    constexpr unsigned kChannels = Rule::kPanels * kPanel;
    const Columns first;
    const auto read_logs = [&](unsigned channel) {
      const Strip* const gate = slot.panels[channel / kPanel] + Rule::kGate;
      return LogDecays(to_bits(read_gate(gate, form.gate_dtype, first.from(channel % kPanel)), channel),
                       form.length);
    };
    float* const decay = &slot.factors.decay.at(LogDecays::own_channel());
    const bool stores_decay = lane_id() % 4 < 2;
    Strip& scratch = slot.mixers[0].scratch;

    // The gate is a step ahead, so that other work fills the gaps between its exponentials.
    LogDecays ahead = read_logs(0);
#pragma unroll 1
    for (unsigned channel = 0; channel < kChannels; channel += kFragmentSize) {
      Strip* const panel = slot.panels[channel / kPanel];
      const Columns at = first.from(channel % kPanel);
      const unsigned next = channel + kFragmentSize;
      const LogDecays logs = ahead;
#pragma unroll 1
      for (int half = 1; !logs.mild && half < kChunk; half *= 2) add_level(panel, at, logs, half);
      ahead = read_logs(next % kChannels);  // the last is not used, but a branch would cost more
      const float whole = exp2_fast(logs.exact / kMagnified);
      apply(panel, at, logs, scratch);
      if (stores_decay) decay[channel] = whole;
      if (form.care.split && next % kPanel == 0) move_strip(panel[Rule::kLow], scratch);
    }
  }

 private:
  using T = typename Rule::Element;

  // At one level of the tree a token either reads or writes, so one fragment holds the factors for both.
  HW_DEVICE void add_level(const Strip* panel, const Columns& at, const LogDecays& logs, int half) {
    const Fragment bits =
        logs.sum(up_to_.flipped([&](int i) { return (i & half) == 0; }).where([&](int i, int t) {
          return (i ^ t) < half;
        }));
    const Fragment factor = generate([&](int i) { return exp2_fast(bits[i]); });
    const Left k = narrow(widen<T>(at.load(panel[kOperandA])) * factor);
    const auto add = [&](Fragment& sums, const Left& reader) {
      Fragment products;
      multiply(products, reader, as_right(k));
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) {
        const bool above = Fragment::row_slot(i) < i / 4;
        if (!above && meet_at_level(Fragment::row(i), Fragment::column(i), half)) sums[i] += products[i];
      }
    };
    add(scores.kk, k);
    if (form_.queries) add(scores.qk, narrow(widen<T>(at.load(panel[kOperandQ])) * factor));
  }

  // An fp32 gate still needs the remainders' strip, so they go to the scratch.
  HW_DEVICE void apply(Strip* panel, const Columns& at, const LogDecays& logs, Strip& scratch) {
    const Fragment k = widen<T>(at.load(panel[kOperandA]));
    const Fragment g = logs.sum(up_to_);
    const Fragment from_start = generate([&](int i) { return exp2_fast(g[i]); });
    const Fragment to_end = generate([&](int i) { return k[i] * exp2_fast(logs.total[i] - g[i]); });
    const Right undone = as_right(narrow(to_end * logs.undo()));
    const Left reading_k = narrow(k * from_start);
    multiply(scores.kk, reading_k, undone);
    Left reading_q;
    if (form_.queries) {
      const Fragment q = widen<T>(at.load(panel[kOperandQ]));
      reading_q = narrow(q * from_start);
      multiply(scores.qk, reading_q, undone);
      add_dots(scores.own_qk, q, k);
      add_dots(scores.q_squares, q, q);
    }
    if (form_.care.thorough) {
      const Fragment exact = to_end * logs.undo();
      const Right low = as_right(remainder(exact, narrow(exact)));
      multiply(scores.kk, reading_k, low);
      multiply(scores.qk, reading_q, low);
      if (logs.mild) add_dots(scores.k_squares, k, k);
    }

    __syncwarp();  // all have read what is overwritten
    at.store(reading_k, panel[kOperandA]);
    at.store(narrow(to_end), panel[Rule::kToEnd]);
    if (form_.queries) at.store(reading_q, panel[kOperandQ]);
    if (form_.care.split) at.store(remainder(to_end, narrow(to_end)), scratch);
  }

  static HW_DEVICE void add_dots(PerRow& sums, const Fragment& a, const Fragment& b) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) sums.x[Fragment::row_slot(i)] += a[i] * b[i];
  }

  static HW_DEVICE void move_strip(Strip& to, const Strip& from) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kChunk * Strip::kPieces; first += kWarpSize)
      to.data[first + lane_id()] = from.data[first + lane_id()];
    __syncwarp();
  }

  const ChunkForm form_;
  const Selection up_to_ = Selection{}.where([](int i, int t) { return t <= i; });
};

}  // namespace headwater::delta::cuda::chunked
