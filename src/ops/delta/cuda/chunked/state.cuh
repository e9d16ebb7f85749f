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
        first_value_(job.first_value + warp * kFragmentSize) {}

  HW_DEVICE void read(const View& view) {
    for_each_element(view, [](float& x, const float& stored) { x = stored; });
  }

  HW_DEVICE void set_identity() {
    const int first_key = first_value_ - params_.identity_column();
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      s_[f] = generate([&](int i) {
        return f * kFragmentSize == first_key && Fragment::row(i) == Fragment::column(i) ? 1.0F : 0.0F;
      });
    }
  }

  HW_DEVICE void write(const View& view) {
    for_each_element(view, [](const float& x, float& stored) { stored = x; });
  }

  //   R = V - r Kh S      E = T R      O = rq (Qh S + W R)      S' = decay S + Kw^T (c E)
  HW_DEVICE void step_forward(ChunkSlot& slot, int chunk) {
    const bool delicate = slot.delicate;
    if (chunk % kChunksPerBlock == 0) write_checkpoint(chunk);
    Fragment reads[2];
    add_reads(reads, slot, &Panel::k);
    const Fragment v = load_input(slot);
    const PerColumn k_scale = slot.k_scale.load();
    finish_products(reads);

    apply_decay(slot);
    const Fragment residual = generate([&](int i) { return v[i] - k_scale[i] * reads[0][i]; });
    delicate ? write_forward<Fine>(slot, chunk, residual, reads[1])
             : write_forward<Coarse>(slot, chunk, residual, reads[1]);
  }

  //   dV = T^T (c Kw dS') + W^T (rq dO)      dS = decay dS' + Qh^T (rq dO) - Kh^T (r dV)
  HW_DEVICE void step_backward(ChunkSlot& slot, int chunk) {
    const bool delicate = slot.delicate;
    if (chunk == job_.chunks - 1 || chunk % kChunksPerBlock == kChunksPerBlock - 1) write_checkpoint(chunk);
    Fragment reads[1];
    add_reads(reads, slot, &Panel::k_to_end);
    const Fragment d_o = load_input(slot);
    finish_products(reads);
    if (delicate) {
      add_reads(reads, slot, &Panel::scratch);
      finish_products(reads);
    }

    apply_decay(slot);
    const Fragment d_errors = reads[0] * slot.write_scale.load();
    delicate ? write_backward<Fine>(slot, chunk, d_errors, widen(as_seen_later(d_o)))
             : write_backward<Coarse>(slot, chunk, d_errors, d_o);
  }

 private:
  static constexpr int kPanels = Config::kPanels;
  static constexpr int kFragments = kPanels * kStripFragments;

  template <typename Precision>
  HW_DEVICE void write_forward(ChunkSlot& slot, int chunk, Fragment errors, Fragment o) {
    const auto residual = Precision::round(errors);
    const auto& solved = Precision::part(slot.solver.solved);
    multiply(errors, residual, load<Right>(solved));
    multiply(o, residual, load<Right>(solved, kChunk));
    const auto update = Precision::round(errors * slot.write_scale.load());

    begin_products(s_);
    add_writes(update, slot, &Panel::k_to_end);
    if constexpr (Precision::kSplit) add_writes(update.high, slot, &Panel::scratch);
    commit_products();
    if (params_.output) emit(slot, narrow<T>(o * slot.q_scale.load()), params_.output, chunk);
    if (params_.errors) {
      emit(slot, narrow(errors), params_.errors, chunk);
      if constexpr (Precision::kSplit) {
        emit(slot, remainder(errors, narrow(errors)), params_.remainders.values, chunk);
      }
    }
    finish_products(s_);
  }

  template <typename Precision>
  HW_DEVICE void write_backward(ChunkSlot& slot, int chunk, Fragment dv, const Fragment& raw_d_o) {
    const auto d_o = Precision::round(raw_d_o * slot.q_scale.load());
    const auto& solved = Precision::part(slot.solver.solved);
    multiply(dv, Precision::round(dv), load_transposed<Right>(solved));
    multiply(dv, d_o, load_transposed<Right>(solved, kChunk));
    const PerColumn k_scale = slot.k_scale.load();
    const auto d_read = Precision::round(generate([&](int i) { return -k_scale[i] * dv[i]; }));

    begin_products(s_);
    add_writes(d_o, slot, &Panel::q);
    add_writes(d_read, slot, &Panel::k);
    commit_products();
    if (params_.output) {
      emit(slot, narrow<T>(dv), params_.output, chunk);
      if constexpr (Precision::kSplit) {
        emit(slot, remainder(dv, as_seen_later(dv)), params_.remainders.values, chunk);
      }
    }
    finish_products(s_);
  }

  // The gradient kernel reads a tensor of T, and rounds that to bf16.
  static HW_DEVICE Left as_seen_later(const Fragment& a) { return narrow(widen<T>(narrow<T>(a))); }

  // Starts the products of the state with the transposes of neighbouring strips.
  template <int kStrips>
  HW_DEVICE void add_reads(Fragment (&reads)[kStrips], const ChunkSlot& slot, Strip Panel::*first) const {
    Left state[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) state[f] = narrow(s_[f]);
    begin_products(reads);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      multiply_by_transposed(reads, state[f], &(slot.panels[f / kStripFragments].*first),
                             f % kStripFragments * kFragmentSize);
    }
    commit_products();
  }

  HW_DEVICE void add_writes(const Left& values, const ChunkSlot& slot, Strip Panel::*keys) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) multiply_by(s_ + p * kStripFragments, values, slot.panels[p].*keys);
  }

  HW_DEVICE void add_writes(const Split<Left>& values, const ChunkSlot& slot, Strip Panel::*keys) {
    add_writes(values.high, slot, keys);
    add_writes(values.low, slot, keys);
  }

  template <typename F>
  HW_DEVICE void for_each_element(const View& view, F f) {
    if (!view) return;
    const int keys = params_.problem.key_dim - Fragment::column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int value = first_value_ + Fragment::row(2 * r);
      if (value >= params_.state_columns()) continue;
      float* stored = view.at<float>(job_.state, job_.head, Fragment::column(0), value);
#pragma unroll
      for (int key = 0; key < kPanels * kPanel; key += 8, stored += 8 * view.stride[2]) {
        Fragment& fragment = s_[key / kFragmentSize];
        const int i = Fragment::element(r, key / 8 % 2 * 2);
        if (key < keys) f(fragment[i], stored[0]);
        if (key + 1 < keys) f(fragment[i + 1], stored[view.stride[2]]);
      }
    }
  }

  HW_DEVICE void write_checkpoint(int chunk) const {
    const Checkpoints& checkpoints = params_.checkpoints;
    const int value_group = first_value_ / kFragmentSize;
    if (checkpoints.data == nullptr || value_group >= checkpoints.value_groups) return;
    uint4* const first =
        checkpoints.at(job_.first_block + chunk / kChunksPerBlock, job_.head, 0, value_group) + lane_id();
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const Left operand = narrow(s_[f]);
      first[f * kWarpSize] = {operand.x[0], operand.x[1], operand.x[2], operand.x[3]};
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
  HW_DEVICE void emit(ChunkSlot& slot, const Left& result, const TokenView& to, int chunk) const {
    __syncwarp();
    store_transposed(result, slot.values[group_], 0, column_);
    __syncwarp();
    const auto sequence = window(to, {job_.batch, job_.begin, job_.length}, job_.head);
    write_back(slot.values[group_], column_,
               (Config::kVectorsOnly ? sequence.known_vectors() : sequence)
                   .from_column(first_value_)
                   .from_row(chunk * kChunk));
  }

  const ScanParams& params_;
  const Job& job_;
  const int group_;
  const int column_;
  const int first_value_;
  Fragment s_[kFragments];
};

}  // namespace headwater::delta::cuda::chunked
