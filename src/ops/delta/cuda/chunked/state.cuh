// One warp's 16 value channels of the state, in registers, and its step over a prepared chunk.
//
// Everything here is transposed: rows are value channels, and columns are key channels or tokens. So the
// state is both the accumulator of its update and the register operand of its reads, and never visits shared
// memory.
#pragma once

#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/slot.cuh"

namespace headwater::delta::cuda::chunked {

template <typename Config>
class State {
 public:
  using T = typename Config::Element;
  using ChunkSlot = Slot<Config::kPanels, Config::kGroups>;

  HW_DEVICE State(const ScanParams& params, const Job& job, int warp)
      : params_(params),
        job_(job),
        group_(warp / kWarpgroupWarps),
        column_(warp % kWarpgroupWarps * kFragmentSize),
        first_value_(job.first_value + warp * kFragmentSize),
        first_block_(params.problem.sequences.first_block(job.sequence, kBlock)),
        output_(sequence_window(params.output)),
        errors_(sequence_window(params.errors)) {}

  HW_DEVICE void read(const View& view) {
    for_each_element(view, [](float& x, const float& stored) { x = stored; });
  }

  HW_DEVICE void write(const View& view) {
    for_each_element(view, [](const float& x, float& stored) { stored = x; });
  }

  //   R = V - r Kh S      E = T R      O = rq (Qh S + W R)      S' = decay S + Kw^T (c E)
  HW_DEVICE void step_forward(ChunkSlot& slot, int step) {
    Fragment reads[2];
    Left operand[kFragments];
    narrow_state(operand, step, step % kChunksPerBlock == 0);
    begin_products(reads);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      multiply_by_transposed(reads, operand[f], &slot.panels[f / kStripFragments].k,
                             f % kStripFragments * kFragmentSize);
    }
    commit_products();
    apply_decay(slot);
    const Fragment v = load_input(slot);
    const PerColumn k_scale = slot.k_scale.load();
    finish_products(reads);

    Fragment errors = generate([&](int i) { return v[i] - k_scale[i] * reads[0][i]; });
    const Left residual = narrow(errors);
    multiply(errors, residual, load<Right>(slot.solved));
    multiply(reads[1], residual, load<Right>(slot.solved, kChunk));
    const Left update = narrow(errors * slot.write_scale.load());

    begin_products(s_);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) multiply_by(s_ + p * kStripFragments, update, slot.panels[p].k_to_end);
    commit_products();
    if (params_.output) emit(slot, narrow<T>(reads[1] * slot.q_scale.load()), output_, step);
    if (params_.errors) emit(slot, narrow(errors), errors_, step);
    finish_products(s_);
  }

  //   dV = T^T (c Kw dS') + W^T (rq dO)      dS = decay dS' + Qh^T (rq dO) - Kh^T (r dV)
  HW_DEVICE void step_backward(ChunkSlot& slot, int step) {
    Fragment reads[1];
    Left operand[kFragments];
    const int chunk = job_.chunk_at(step);
    narrow_state(operand, chunk, step == 0 || chunk % kChunksPerBlock == kChunksPerBlock - 1);
    apply_decay(slot);
    begin_products(reads);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      multiply_by_transposed(reads, operand[f], &slot.panels[f / kStripFragments].k_to_end,
                             f % kStripFragments * kFragmentSize);
    }
    commit_products();
    const Left d_o = narrow(load_input(slot) * slot.q_scale.load());
    finish_products(reads);

    Fragment dv = reads[0] * slot.write_scale.load();
    multiply(dv, narrow(dv), load_transposed<Right>(slot.solved));
    multiply(dv, d_o, load_transposed<Right>(slot.solved, kChunk));
    const PerColumn k_scale = slot.k_scale.load();
    const Left d_read = narrow(generate([&](int i) { return -k_scale[i] * dv[i]; }));

    begin_products(s_);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      multiply_by(s_ + p * kStripFragments, d_o, slot.panels[p].q);
    }
#pragma unroll
    for (int p = 0; p < kPanels; ++p) multiply_by(s_ + p * kStripFragments, d_read, slot.panels[p].k);
    commit_products();
    emit(slot, narrow<T>(dv), output_, chunk);
    finish_products(s_);
  }

 private:
  static constexpr int kPanels = Config::kPanels;
  static constexpr int kFragments = kPanels * kStripFragments;

  template <typename F>
  HW_DEVICE void for_each_element(const View& view, F f) {
    if (!view) return;
    const int keys = params_.problem.key_dim - Fragment::column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int value = first_value_ + Fragment::row(2 * r);
      if (value >= params_.problem.value_dim) continue;
      float* stored = view.at<float>(job_.sequence, job_.head, Fragment::column(0), value);
#pragma unroll
      for (int key = 0; key < kPanels * kPanel; key += 8, stored += 8 * view.stride[2]) {
        Fragment& fragment = s_[key / kFragmentSize];
        const int i = Fragment::element(r, key / 8 % 2 * 2);
        if (key < keys) f(fragment[i], stored[0]);
        if (key + 1 < keys) f(fragment[i + 1], stored[view.stride[2]]);
      }
    }
  }

  HW_DEVICE void narrow_state(Left (&operand)[kFragments], int chunk, bool enters_block) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) operand[f] = narrow(s_[f]);
    const Checkpoints& checkpoints = params_.checkpoints;
    const int value_group = first_value_ / kFragmentSize;
    if (checkpoints.data == nullptr || !enters_block || value_group >= checkpoints.value_groups) return;
    uint4* const first =
        checkpoints.at(first_block_ + chunk / kChunksPerBlock, job_.head, 0, value_group) + lane_id();
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const std::uint32_t* x = operand[f].x;
      first[f * kWarpSize] = {x[0], x[1], x[2], x[3]};
    }
  }

  HW_DEVICE void apply_decay(const ChunkSlot& slot) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) s_[f] = s_[f] * slot.decay.load(f * kFragmentSize);
  }

  HW_DEVICE Fragment load_input(const ChunkSlot& slot) const {
    return widen<T>(load_transposed<Left>(slot.values[group_], 0, column_));
  }

  // Through this warp's columns of the input, which it has read by now.
  HW_DEVICE void emit(ChunkSlot& slot, const Left& result, const Window<std::uint16_t>& to, int chunk) const {
    __syncwarp();
    store_transposed(result, slot.values[group_], 0, column_);
    __syncwarp();
    write_back(slot.values[group_], column_, to.from_row(chunk * kChunk));
  }

  HW_DEVICE Window<std::uint16_t> sequence_window(const TokenView& tensor) const {
    auto whole = window(tensor, {job_.batch, job_.begin, job_.length}, job_.head).from_column(first_value_);
    whole.vectors |= Config::kVectorsOnly;
    return whole;
  }

  const ScanParams& params_;
  const Job& job_;
  const int group_;
  const int column_;
  const int first_value_;
  const std::int64_t first_block_;
  const Window<std::uint16_t> output_, errors_;
  Fragment s_[kFragments];
};

}  // namespace headwater::delta::cuda::chunked
