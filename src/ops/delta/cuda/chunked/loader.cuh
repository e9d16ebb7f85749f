// How a preparing warp brings a chunk into its slot: by TMA on Hopper, and by its own lanes anywhere.
//
// A loader is a kernel argument. After start() and finish(), tokens past the sequence's end have zero q, k
// and values.
#pragma once

#include "cuda/tma.cuh"
#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/slot.cuh"

namespace headwater::delta::cuda::chunked {

template <typename Source>
struct Sources {
  Source of_panel[3];  // k, q and g, in the order of their strips
  Source input;
  int panel_strips;  // 4 if g is fp32

  // Calls f(strip, source, head, first column) for each strip of the slot that is loaded.
  template <typename AnySlot, typename F>
  HW_DEVICE void for_each_strip(AnySlot& slot, const Job& job, F f) const {
#pragma unroll 1
    for (int p = 0; p < AnySlot::kPanelCount; ++p) {
#pragma unroll 1
      for (int n = 0; n < panel_strips; ++n) {
        f((&slot.panels[p].k)[n], of_panel[min(n, 2)], n < 2 ? job.key_head : job.head,
          p * kPanel + (n == 3 ? WideStrip::kColumns : 0));
      }
    }
#pragma unroll 1
    for (int group = 0; group < job.groups; ++group) {
      f(slot.values[group], input, job.head, job.first_value + group * kPanel);
    }
  }
};

inline int count_panel_strips(const ScanParams& params) {
  return params.g.view.dtype == DType::kFloat32 ? 4 : 3;
}

struct LaneLoader : Sources<TokenView> {
  explicit LaneLoader(const ScanParams& p) : Sources{{p.k, p.q, p.g}, p.input, count_panel_strips(p)} {}

  template <typename AnySlot>
  HW_DEVICE void start(AnySlot& slot, const Job& job, int step) const {
    for_each_strip(slot, job, [&](Strip& strip, const TokenView& source, int head, int column) {
      if (source.view.dtype == DType::kFloat32) {
        fetch<kWarpSize>(reinterpret_cast<WideStrip&>(strip),
                         window<float>(source, job.tokens_at(step), head).from_column(column));
      } else {
        fetch<kWarpSize>(strip, window(source, job.tokens_at(step), head).from_column(column));
      }
    });
  }

  template <typename AnySlot>
  HW_DEVICE void finish(AnySlot&, const Job&, int /*step*/, int /*round*/) const {
    wait_for_copies();
    __syncwarp();
  }
};

struct TmaLoader : Sources<CUtensorMap> {
  explicit TmaLoader(const ScanParams& p)
      : Sources{{make_tensor_map(p.k, p.problem.sequences, p.problem.key_heads),
                 make_tensor_map(p.q, p.problem.sequences, p.problem.key_heads),
                 make_tensor_map(p.g, p.problem.sequences, p.problem.value_heads)},
                make_tensor_map(p.input, p.problem.sequences, p.problem.value_heads),
                count_panel_strips(p)} {}

  template <typename AnySlot>
  HW_DEVICE void start(AnySlot& slot, const Job& job, int step) const {
    publish_strips();  // the slot's earlier writers go before the copy engine
    if (elect_one()) {
      expect_boxes(slot.loaded, AnySlot::kPanelCount * panel_strips + job.groups);
      for_each_strip(slot, job, [&](Strip& strip, const CUtensorMap& source, int head, int column) {
        fetch_box(&strip, source, {job.batch, job.first_token(step), head, column}, slot.loaded);
      });
    }
    slot.loaded.arrive();
  }

  // A box does not stop at the end of a packed sequence, so what it took of the next is wiped.
  template <typename AnySlot>
  HW_DEVICE void finish(AnySlot& slot, const Job& job, int step, int round) const {
    slot.loaded.wait(round);
#pragma unroll 1
    for (int i = job.length_at(step) * Strip::kPieces + lane_id(); i < kChunk * Strip::kPieces;
         i += kWarpSize) {
      for (Panel& panel : slot.panels) panel.k.data[i] = panel.q.data[i] = {};
      for (Strip& values : slot.values) values.data[i] = {};
    }
    __syncwarp();
  }
};

}  // namespace headwater::delta::cuda::chunked
