// A block's dO, dV and E: bringing them into shared memory, and their scores. All four warps work together.
#pragma once

#include "ops/delta/cuda/chunked/block.cuh"

namespace headwater::delta::cuda::chunked {

// Bit c says that chunk c has remainders.
struct DelicateChunks {
  unsigned of_dv, of_errors;

  // Each lane loads one flag, and the warp gathers them when they have arrived.
  static HW_DEVICE int request(const GradientParams& params, const BlockJob& job) {
    const int chunk = lane_id() % kChunksPerBlock;
    const std::uint8_t* flags = lane_id() < kChunksPerBlock
                                    ? params.dv_remainders.present(job.number, job.head)
                                    : params.error_remainders.present(job.number, job.head);
    return kChunk * chunk < job.tokens.length ? flags[chunk] : 0;
  }

  static HW_DEVICE DelicateChunks gather(int flag) {
    const unsigned bits = __ballot_sync(kAllLanes, flag != 0);
    constexpr unsigned kBlockBits = (1U << kChunksPerBlock) - 1;
    return {bits & kBlockBits, bits >> kChunksPerBlock & kBlockBits};
  }

  HW_DEVICE bool any() const { return (of_dv | of_errors) != 0; }
};

template <typename T, typename Precision>
class Values {
 public:
  using Tiles = ValueTiles<Precision>;

  HW_DEVICE Values(const GradientParams& params, const BlockJob& job, BlockTiles& block,
                   DelicateChunks delicate = {})
      : params_(params), job_(job), block_(block), tiles_(block.values<Precision>()), delicate_(delicate) {}

  // Whether one slice holds all values for the whole kernel. The caller fetches that one.
  HW_DEVICE bool resident() const { return !Precision::kSplit && params_.problem.value_dim <= Tiles::kSlice; }

  HW_DEVICE void fetch_slice(int first) const {
    const auto fetch_from = [&](auto& tile, const TokenView& tensor, auto order) {
      fetch<kBlockThreads>(tile, window(tensor, job_.tokens, job_.head).from_column(first), order);
    };
    fetch_from(tiles_.d_o, params_.d_o, TokenOrder{});
    fetch_from(high_part(tiles_.dv), params_.dv, TokenOrder{});
    fetch_from(high_part(tiles_.errors), params_.errors, TokenOrder{});
    if constexpr (Precision::kSplit) {
      const auto only = [](unsigned chunks) {  // The other rows are sent past the end, and so read as zeros.
        return [=](unsigned row) { return (chunks >> row / kChunk & 1) != 0 ? TokenOrder{}(row) : kBlock; };
      };
      fetch_from(tiles_.dv.low, params_.dv_remainders.values, only(delicate_.of_dv));
      fetch_from(tiles_.errors.low, params_.error_remainders.values, only(delicate_.of_errors));
    }
  }

  HW_DEVICE void await_slice() const {
    wait_for_copies();
    __syncthreads();
    if constexpr (std::is_same_v<T, fp16>) {  // The states and E need bf16's range, and operands must agree.
      convert_to_bf16(tiles_.d_o);
      convert_to_bf16(high_part(tiles_.dv));
      __syncthreads();
    }
  }

  // Calls f(first value channel, how many) with each slice in shared memory.
  template <typename F>
  HW_DEVICE void for_each_slice(F f) const {
#pragma unroll 1
    for (int first = 0; first < params_.problem.value_dim; first += Tiles::kSlice) {
      if (!resident()) {
        __syncthreads();  // all are done with the last slice
        fetch_slice(first);
        await_slice();
      }
      f(first, min(params_.problem.value_dim - first, Tiles::kSlice));
    }
  }

  // A warp takes one chunk's tile on the diagonal of both triangles, and three of one triangle's other six.
  HW_DEVICE void compute_scores(int warp) const {
    const auto row_of = [&](int n) { return warp % 2 == 0 ? 3 : min(n + 1, 2); };
    const auto column_of = [&](int n) { return warp % 2 == 0 ? n : n / 2; };
    Fragment own_q, own_a, others[3];
    for_each_slice([&](int /*first*/, int count) {
#pragma unroll 1
      for (int value = 0; value < count; value += kFragmentSize) {
        const auto add = [&](Fragment& scores, const auto& rows, int row, int column) {
          multiply(scores, load<Left>(rows, kChunk * row, value),
                   load<Right>(tiles_.errors, kChunk * column, value));
        };
        const auto add_others = [&](const auto& rows) {
#pragma unroll
          for (int n = 0; n < 3; ++n) add(others[n], rows, row_of(n), column_of(n));
        };
        add(own_q, tiles_.d_o, warp, warp);
        add(own_a, tiles_.dv, warp, warp);
        warp < 2 ? add_others(tiles_.d_o) : add_others(tiles_.dv);
      }
    });

    const auto row_token = [](int i) { return TokenOrder{}(Fragment::row(i)); };
    const auto below_diagonal = [&](const Fragment& scores) {
      return Precision::round(generate([&](int i) { return token_of(i) < row_token(i) ? scores[i] : 0.0F; }));
    };
    if (holds_diagonal()) {
      block_.own_score[kChunk * warp + row_token(0)] = diagonal(own_q).x[0];
      block_.own_score[kChunk * warp + row_token(2)] = diagonal(own_q).x[1];
    }
    store(below_diagonal(own_q), tiles_.scores(warp, warp).q);
    store(below_diagonal(own_a), tiles_.scores(warp, warp).a);
#pragma unroll
    for (int n = 0; n < 3; ++n) {
      auto& scores = tiles_.scores(row_of(n), column_of(n));
      store(Precision::round(others[n]), warp < 2 ? scores.q : scores.a);
    }
  }

 private:
  template <typename AnyTile>
  static HW_DEVICE void convert_to_bf16(AnyTile& tile) {
    const auto convert = [](std::uint32_t pair) {
      return pack<bf16>(unpack<fp16>(pair).x, unpack<fp16>(pair).y);
    };
#pragma unroll 2
    for (int i = threadIdx.x; i < AnyTile::kRows * AnyTile::kPieces; i += kBlockThreads) {
      const uint4 x = tile.data[i];
      tile.data[i] = {convert(x.x), convert(x.y), convert(x.z), convert(x.w)};
    }
  }

  const GradientParams& params_;
  const BlockJob& job_;
  BlockTiles& block_;
  Tiles& tiles_;
  const DelicateChunks delicate_;
};

}  // namespace headwater::delta::cuda::chunked
