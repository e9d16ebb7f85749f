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
  Source q, k, g, input;
  bool wide_gate;

  // Calls f(strip, source, head, first column) for each strip of the slot that is loaded.
  template <typename AnySlot, typename F>
  HW_DEVICE void for_each_strip(AnySlot& slot, const Job& job, F f) const {
#pragma unroll 1
    for (int p = 0; p < AnySlot::kPanelCount; ++p) {
      Panel& panel = slot.panels[p];
      f(panel.k, k, job.key_head, p * kPanel);
      f(panel.q, q, job.key_head, p * kPanel);
      if (wide_gate) {
        f(panel.wide_gate(0), g, job.head, p * kPanel);
        f(panel.wide_gate(1), g, job.head, p * kPanel + WideStrip::kColumns);
      } else {
        f(panel.gate(), g, job.head, p * kPanel);
      }
    }
#pragma unroll 1
    for (int group = 0; group < job.groups; ++group) {
      f(slot.values[group], input, job.head, job.first_value + group * kPanel);
    }
  }
};

struct LaneLoader : Sources<TokenView> {
  explicit LaneLoader(const ScanParams& p)
      : Sources{p.q, p.k, p.g, p.input, p.g.view.dtype == DType::kFloat32} {}

  template <typename AnySlot>
  HW_DEVICE void start(AnySlot& slot, const Job& job, int step) const {
    for_each_strip(
        slot, job, [&]<typename AnyStrip>(AnyStrip& strip, const TokenView& source, int head, int column) {
          fetch<kWarpSize>(
              strip,
              window<typename AnyStrip::Element>(source, job.tokens_at(step), head).from_column(column));
        });
  }

  template <typename AnySlot>
  HW_DEVICE void look_ahead(AnySlot&, const Job& job, int step) const {
    prefetch<kWarpSize>(k, job.tokens_at(step), job.key_head);
    prefetch<kWarpSize>(q, job.tokens_at(step), job.key_head);
    prefetch<kWarpSize>(g, job.tokens_at(step), job.head);
    prefetch<kWarpSize>(input, job.tokens_at(step), job.head, job.first_value, job.groups * kPanel);
  }

  template <typename AnySlot>
  HW_DEVICE void finish(AnySlot&, const Job&, int /*step*/, int /*round*/) const {
    wait_for_copies();
    __syncwarp();
  }
};

struct TmaLoader : Sources<CUtensorMap> {
  explicit TmaLoader(const ScanParams& p)
      : Sources{make_tensor_map(p.q, p.problem.sequences, p.problem.key_heads),
                make_tensor_map(p.k, p.problem.sequences, p.problem.key_heads),
                make_tensor_map(p.g, p.problem.sequences, p.problem.value_heads),
                make_tensor_map(p.input, p.problem.sequences, p.problem.value_heads),
                p.g.view.dtype == DType::kFloat32} {}

  template <typename AnySlot>
  HW_DEVICE void start(AnySlot& slot, const Job& job, int step) const {
    publish_strips();  // the slot's earlier writers go before the copy engine
    if (elect_one()) {
      expect_boxes(slot.loaded, AnySlot::kPanelCount * (wide_gate ? 4 : 3) + job.groups);
      for_each_strip(slot, job, [&](auto& strip, const CUtensorMap& source, int head, int column) {
        fetch_box(&strip, source, {job.batch, job.first_token(step), head, column}, slot.loaded);
      });
    }
    slot.loaded.arrive();
  }

  template <typename AnySlot>
  HW_DEVICE void look_ahead(AnySlot& slot, const Job& job, int step) const {
    if (!elect_one()) return;
    for_each_strip(slot, job, [&](auto&, const CUtensorMap& source, int head, int column) {
      prefetch_box(source, {job.batch, job.first_token(step), head, column});
    });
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
