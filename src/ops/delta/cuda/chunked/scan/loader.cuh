// How a preparing warp brings a chunk into its slot: by TMA on Hopper, and by its own lanes anywhere.
//
// A loader is a kernel argument. After start() and finish(), tokens past the sequence's end have zero
// operands and values.
#pragma once

#include "cuda/tma.cuh"
#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/scan/slot.cuh"

namespace headwater::delta::cuda::chunked {

template <typename Rule, typename Source>
struct Sources {
  static constexpr int kOperands = Rule::kOperands;

  Source of_panel[kOperands + 1] = {};  // in the order of their strips, with g last
  Source input;
  int panel_strips = kOperands;
  int input_column;  // for a transposed summary it lies past the tensor's end, where all is zero

  // describe(tensor, heads) makes a source.
  template <typename Describe>
  Sources(const ScanParams& params, Describe describe)
      : input(describe(params.input, params.problem.value_heads)),
        input_column(params.gives_weights() ? kMaxHeadDim : 0) {
    for (int n = 0; n < kOperands; ++n) of_panel[n] = describe(params.operands[n], params.problem.key_heads);
    if (!params.g) return;
    of_panel[kOperands] = describe(params.g, params.problem.value_heads);
    panel_strips += params.g.view.dtype == DType::kFloat32 ? 2 : 1;
  }

  // Calls f(strip, source, head, first column) for each strip of the slot that is loaded.
  // Unrolled, it is quicker and takes more registers.
  template <bool kUnrolled, typename F>
  HW_DEVICE void for_each_strip(Slot<Rule>& slot, const Job& job, F f) const {
    constexpr int kUnroll = kUnrolled ? kOperands + 2 : 1;
#pragma unroll kUnroll
    for (int n = 0; n < std::min(kOperands + 2, Rule::kStrips); ++n) {
      if (n >= kOperands && n >= panel_strips) break;
#pragma unroll kUnroll
      for (int p = 0; p < Rule::kPanels; ++p) {
        f(slot.panels[p][n], of_panel[min(n, kOperands)], n < kOperands ? job.key_head : job.head,
          p * kPanel + (n > kOperands ? WideStrip::kColumns : 0));
      }
    }
#pragma unroll kUnroll
    for (int group = 0; group < Rule::kGroups; ++group) {
      if (group < job.groups)
        f(slot.values[group], input, job.head, input_column + job.first_value + group * kPanel);
    }
  }
};

template <typename Rule>
struct LaneLoader : Sources<Rule, TokenView> {
  explicit LaneLoader(const ScanParams& params)
      : Sources<Rule, TokenView>(params, [](const TokenView& tensor, int /*heads*/) { return tensor; }) {}

  HW_DEVICE void start(Slot<Rule>& slot, const Job& job, int step) const {
    this->template for_each_strip<false>(
        slot, job, [&](Strip& strip, const TokenView& source, int head, int column) {
          if (source.view.dtype == DType::kFloat32) {
            fetch<kWarpSize>(reinterpret_cast<WideStrip&>(strip),
                             window<float>(source, job.tokens_at(step), head).from_column(column));
          } else {
            fetch<kWarpSize>(strip, window(source, job.tokens_at(step), head).from_column(column));
          }
        });
  }

  HW_DEVICE void finish(Slot<Rule>&, const Job&, int /*step*/, int /*round*/) const {
    wait_for_copies();
    __syncwarp();
  }
};

template <typename Rule>
struct TmaLoader : Sources<Rule, CUtensorMap> {
  explicit TmaLoader(const ScanParams& params)
      : Sources<Rule, CUtensorMap>(params, [&](const TokenView& tensor, int heads) {
          return make_tensor_map(tensor, params.problem.sequences, heads);
        }) {}

  HW_DEVICE void start(Slot<Rule>& slot, const Job& job, int step) const {
    publish_to_products();  // the slot's earlier writers go before the copy engine
    if (elect_one()) {
      expect_boxes(slot.loaded, Rule::kPanels * this->panel_strips + job.groups);
      this->template for_each_strip<Rule::kWriters == 1>(
          slot, job, [&](Strip& strip, const CUtensorMap& source, int head, int column) {
            fetch_box(&strip, source, {job.batch, job.first_token(step), head, column}, slot.loaded);
          });
    }
    slot.loaded.arrive();
  }

  // A box does not stop at the end of a packed sequence, so what it took of the next is wiped.
  HW_DEVICE void finish(Slot<Rule>& slot, const Job& job, int step, int round) const {
    slot.loaded.wait(round);
#pragma unroll 1
    for (int i = job.length_at(step) * Strip::kPieces + lane_id(); i < kChunk * Strip::kPieces;
         i += kWarpSize) {
      for (auto& panel : slot.panels) {
        for (int n = 0; n < Rule::kOperands; ++n) panel[n].data[i] = {};
      }
      for (Strip& values : slot.values) values.data[i] = {};
    }
    __syncwarp();
  }
};

}  // namespace headwater::delta::cuda::chunked
