// One warp's 16 value channels of the state, in registers, and what a rule's step does with them.
//
// Everything here is transposed: rows are value channels, and columns are key channels or tokens. So the
// state is both the accumulator of its update and the register operand of its reads, and never visits shared
// memory.
#pragma once

#include "cuda/stored.cuh"
#include "cuda/transfer.cuh"
#include "ops/delta/cuda/chunked/scan/slot.cuh"

namespace headwater::delta::cuda::chunked {

// The gradient kernel rounds dO to bf16. In a delicate chunk the scan must work from the same numbers.
template <typename T, typename Precision>
HW_DEVICE Fragment as_seen_later(const Left& d_o) {
  return Precision::kSplit ? widen(as_bf16<T>(d_o)) : widen<T>(d_o);
}

// kVectorsOnly promises that the output can be written in 16-byte pieces.
template <typename Rule, bool kVectorsOnly>
class State {
 public:
  using ChunkSlot = Slot<Rule>;

  HW_DEVICE State(const ScanParams& params, const Job& job, int warp)
      : params_(params),
        job_(job),
        group_(warp / kWarpgroupWarps),
        column_(warp % kWarpgroupWarps * kFragmentSize),
        first_value_(job.first_value + warp * kFragmentSize),
        output_(find_output()) {}

  HW_DEVICE void read(const View& view, std::int64_t row) {
    with_storage(view, [&]<typename E>() {
      for_each_element<E>(view, row, [](float& x, const E* stored) { x = load_single(stored); });
    });
  }

  // The warp's share of the state from which a summary starts.
  HW_DEVICE void set_identity() {
    const int first_key = first_value_ - params_.identity_column;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      s_[f] = generate([&](int i) {
        return f * kFragmentSize == first_key && Fragment::row(i) == Fragment::column(i) ? 1.0F : 0.0F;
      });
    }
  }

  HW_DEVICE void write(const View& view, std::int64_t row) {
    with_storage(view, [&]<typename E>() {
      for_each_element<E>(view, row, [](float x, E* stored) { store_single(stored, x); });
    });
  }

  // Before a chunk's step, if the scan enters a block there.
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

  HW_DEVICE float scale() const { return params_.problem.scale; }
  HW_DEVICE bool gives_weights() const { return params_.gives_weights(); }

  HW_DEVICE Left load_input(const ChunkSlot& slot) const {
    if constexpr (kKeepsPieces) return {load_matrices<true>(slot.values[group_].data + input_piece_)};
    return load_transposed<Left>(slot.values[group_], 0, column_);
  }

  // The upper or the lower matrix of a mixer.
  HW_DEVICE Right load_mixer(const Mixer::Matrices& tile, int row) const {
    if constexpr (kKeepsPieces) return {load_matrices(&tile.piece(row, 0) + mixer_piece_)};
    return load<Right>(tile, row);
  }

  HW_DEVICE Split<Right> load_mixer(const Split<Mixer::Matrices>& tile, int row) const {
    return {load_mixer(tile.high, row), load_mixer(tile.low, row)};
  }

  // Starts the products of the state with the transposes of neighbouring strips, and if `with_low` adds those
  // with the writers' remainders.
  template <int kStrips>
  HW_DEVICE void start_reads(Fragment (&reads)[kStrips], const ChunkSlot& slot, int first_strip,
                             bool with_low = false) const {
    Left state[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) state[f] = narrow(s_[f]);
    const auto start = [&](int strip) {
      begin_products(reads);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        multiply_by_transposed(reads, state[f], slot.panels[f / kStripFragments] + strip,
                               f % kStripFragments * kFragmentSize);
      }
      commit_products();
    };
    if (with_low) {
      start(Rule::kLow);
      finish_products(reads);
    }
    start(first_strip);
    if constexpr (Rule::kWriters == 2 && kPanels == 2) finish_products(reads);  // for want of registers
  }

  // The reads have a rounded copy of the state, so it may decay before they finish.
  template <int kFirstStrip, int kStrips>
  HW_DEVICE void decay(Fragment (&reads)[kStrips], const ChunkSlot& slot, bool thorough) {
    if (__builtin_expect(thorough, 0)) read_remainders<kFirstStrip>(reads, slot);
    __syncwarp();  // or the decay gets between the products, and holds the later ones up
#pragma unroll
    for (int f = 0; f < kFragments; ++f) s_[f] = s_[f] * slot.factors.decay.load(f * kFragmentSize);
  }

  HW_DEVICE void begin_writes() { begin_products(s_); }
  HW_DEVICE void finish_writes() { finish_products(s_); }

  // Between those two: adds the product of the values with a writer's strip to the state.
  HW_DEVICE void add_writes(const Left& values, const ChunkSlot& slot, int strip) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) multiply_by(s_ + p * kStripFragments, values, slot.panels[p][strip]);
  }

  HW_DEVICE void add_writes(const Split<Left>& values, const ChunkSlot& slot, int strip) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      multiply_by(s_ + p * kStripFragments, values.high, slot.panels[p][strip]);
      multiply_by(s_ + p * kStripFragments, values.low, slot.panels[p][strip]);
    }
  }

  // In reverse, what the error's reader takes from the state.
  template <typename Operand>
  HW_DEVICE void add_error_reads(const Operand& d_read, const ChunkSlot& slot) {
    add_writes(d_read, slot, kOperandA);
    if constexpr (std::is_same_v<Operand, Split<Left>> && Rule::kReaderLow < Rule::kStrips)
      add_writes(d_read.high, slot, Rule::kReaderLow);
  }

  // Before the writes, or its products would queue behind theirs. A summary's weights need bf16's range.
  HW_DEVICE void stage_output(ChunkSlot& slot, const Fragment& output) const {
    stage(slot, gives_weights() ? narrow(output) : narrow<typename Rule::Element>(output));
  }

  HW_DEVICE void emit_output(ChunkSlot& slot, int chunk) const {
    if constexpr (kVectorsOnly) {
      const uint4 piece = slot.values[group_].data[output_.piece];
      const std::uint64_t step = kChunk * sizeof *output_.first * params_.output.view.stride[1];
      auto* const to = reinterpret_cast<std::byte*>(output_.first) + static_cast<unsigned>(chunk) * step;
      if (chunk * kChunk < output_.rows) *reinterpret_cast<uint4*>(to) = piece;
    } else if (params_.output) {
      emit(slot, params_.output, chunk);
    }
  }

  template <typename Precision>
  HW_DEVICE void emit_errors(ChunkSlot& slot, const Fragment& errors, int chunk) const {
    if (params_.errors) {
      stage(slot, narrow(errors));
      emit(slot, params_.errors, chunk);
    }
    if constexpr (Precision::kSplit) emit_remainder(slot, errors, narrow(errors), chunk);
  }

  HW_DEVICE void emit_remainder(ChunkSlot& slot, const Fragment& exact, const Left& high, int chunk) const {
    if (!params_.remainders.values) return;
    stage(slot, remainder(exact, high));
    emit(slot, params_.remainders.values, chunk);
  }

 private:
  static constexpr int kPanels = Rule::kPanels;
  static constexpr int kFragments = kPanels * kStripFragments;
  // Where the step is the limit and there are registers to spare, a lane finds its places in a slot's tiles
  // only once.
  static constexpr bool kKeepsPieces = kHasWgmma && Rule::kBoundByStep && kPanels == 2;

  template <typename Operand, bool kTranspose, typename AnyTile>
  static HW_DEVICE int find_piece(int column) {
    if constexpr (!kKeepsPieces) return 0;
    const AnyTile& any = shared_memory<AnyTile>();
    return opaque(static_cast<int>(block_piece<Operand, kTranspose>(any, 0, column) - any.data));
  }

  // Adds what rounding took from the state, and from the error's reader. Registers are short, so each warp
  // multiplies alone, a fragment at a time.
  template <int kFirstStrip, int kStrips>
  HW_DEVICE void read_remainders(Fragment (&reads)[kStrips], const ChunkSlot& slot) const {
    constexpr bool kForward = kFirstStrip == kOperandA && kStrips == 2;
    const auto swapped = [](const Fragment& a) { return generate([&](int i) { return a[i ^ 1]; }); };
    finish_products(reads);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      __syncwarp();  // or all fragments start at once
      const auto strip = [&](int n) {
        return load<Right>(slot.panels[f / kStripFragments][n], 0, f % kStripFragments * kFragmentSize);
      };
      // Rounded in the usual order, it would be kept from before.
      const Fragment high = swapped(widen(narrow(swapped(s_[f]))));
      const Left low = narrow(generate([&](int i) { return s_[f][i] - high[i]; }));
#pragma unroll
      for (int n = 0; n < kStrips; ++n) multiply(reads[n], low, strip(kFirstStrip + n));
      if constexpr (kForward && Rule::kReaderLow < Rule::kStrips)
        multiply(reads[0], narrow(high), strip(Rule::kReaderLow));
    }
  }

  template <typename E, typename F>
  HW_DEVICE void for_each_element(const View& view, std::int64_t row, F f) {
    if (!view || row == kNoSlot) return;
    const int keys = params_.state_rows() - Fragment::column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int value = first_value_ + Fragment::row(2 * r);
      if (value >= params_.state_columns()) continue;
      E* stored = view.at<E>(row, job_.head, Fragment::column(0), value);
#pragma unroll
      for (int key = 0; key < kPanels * kPanel; key += 8, stored += 8 * view.stride[2]) {
        Fragment& fragment = s_[key / kFragmentSize];
        const int i = Fragment::element(r, key / 8 % 2 * 2);
        if (key < keys) f(fragment[i], stored);
        if (key + 1 < keys) f(fragment[i + 1], stored + view.stride[2]);
      }
    }
  }

  // Through this warp's columns of the input, which it has read by now.
  HW_DEVICE void stage(ChunkSlot& slot, const Left& result) const {
    __syncwarp();
    if constexpr (kKeepsPieces) {
      store_matrices<true>(slot.values[group_].data + input_piece_, result);
    } else {
      store_transposed(result, slot.values[group_], 0, column_);
    }
    __syncwarp();
  }

  // The lane's piece of each chunk's output. Finding it anew would make the step a tenth longer.
  struct OutputPiece {
    std::uint16_t* first;
    int rows;  // from the lane's own on
    int piece;
  };

  HW_DEVICE OutputPiece find_output() const {
    // Eight lanes take every other row, which lie in different banks.
    const int row = (lane_id() & 6) + lane_id() / 8 % 2 + lane_id() / 16 * 8, half = lane_id() % 2;
    const auto own = window(params_.output, {job_.batch, job_.begin, job_.length}, job_.head)
                         .known_vectors()
                         .from_row(row)
                         .from_column(first_value_ + 8 * half);
    return {opaque(own.data), opaque(params_.output && own.columns > 0 ? own.rows : 0),
            opaque(static_cast<int>(Strip::index(row, column_ / 8 + half)))};
  }

  HW_DEVICE void emit(ChunkSlot& slot, const TokenView& to, int chunk) const {
    const auto sequence = window(to, {job_.batch, job_.begin, job_.length}, job_.head);
    write_back(slot.values[group_], column_,
               (kVectorsOnly ? sequence.known_vectors() : sequence)
                   .from_column(first_value_)
                   .from_row(chunk * kChunk));
  }

  const ScanParams& params_;
  const Job& job_;
  const int group_;
  const int column_;
  const int first_value_;
  const OutputPiece output_;
  const int input_piece_ = find_piece<Left, true, Strip>(column_);
  const int mixer_piece_ = find_piece<Right, false, Mixer::Matrices>(0);
  Fragment s_[kFragments];
};

}  // namespace headwater::delta::cuda::chunked
