// The gradients of q, k, the gate and beta for 16 key channels of one block, by one warp.
//
// Fragments have channels for rows and tokens for columns. Each chunk gathers three products: its readers'
// with all that was written before the chunk, and its writers' with all that reads after it. They start from
// the states at the block's ends and are carried towards the chunk, Horner-wise, one chunk's decay at a time.
// No factor on the way exceeds 1.
//
// The loops over chunks are rolled, which costs some register moves. Unrolled, the kernel outgrows the
// instruction cache and takes 60% longer.
#pragma once

#include "ops/delta/cuda/chunked/pairs.cuh"
#include "ops/delta/cuda/chunked/timeline.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T, typename Precision>
class Channels {
 public:
  HW_DEVICE Channels(BlockTiles& block, ChannelTiles& tiles)
      : block_(block), values_(block.values<Precision>()), tiles_(tiles) {}

  // S dO^T, S dV^T and dS' E^T over the slice in shared memory. The checkpoints are those of its first
  // values.
  HW_DEVICE void read_states(const uint4* state, const uint4* d_state, int stride, int values) {
    constexpr int kAhead = kPanel / kFragmentSize;
    Left s[kAhead], ds[kAhead];
    const auto request = [&](int n) {
      s[n] = load_checkpoint(state);
      ds[n] = load_checkpoint(d_state);
      state += stride;
      d_state += stride;
    };
#pragma unroll
    for (int n = 0; n < kAhead; ++n) request(n);
#pragma unroll 1
    for (int first = 0; first < values; first += kPanel) {
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        const Left rows = transpose(s[n]), d_rows = transpose(ds[n]);
        multiply(states_, d_rows,
                 as_right(transpose(s[n])));  // Transposing again is cheaper than reordering.
        if (first + kPanel < values) request(n);
        read_values(rows, d_rows, first + n * kFragmentSize);
      }
    }
  }

  // Leaves the gradients of q, k and the raw gate in their tiles, and adds to dbeta.
  HW_DEVICE void differentiate(BlockGate& gate) {
    // What every decay in the block owes to the state that leaves it: the row sums of S' dS'.
    PerRow carry = holds_diagonal() ? diagonal(states_) : PerRow{};
#pragma unroll 1
    for (int c = 0; c < kChunksPerBlock; ++c) {
      BlockGate::Slopes unused;
      Fragment g = gate.log_decays(c, unused);
      const PerRow total = running_sum<false>(g);
      carry_writes_forward(c, g, total, carry);
    }
    carry = {{sum_over_row(carry.x[0]), sum_over_row(carry.x[1])}};
#pragma unroll 1
    for (int c = kLast; c >= 0; --c) {
      BlockGate::Slopes slopes;
      Fragment g = gate.log_decays(c, slopes);
      const PerRow total = running_sum<false>(g);
      Fragment d_log_decay = finish_chunk(c, g, total);
      carry = running_sum<true>(d_log_decay, carry);
      gate.differentiate(c, d_log_decay, slopes);
    }
  }

 private:
  static constexpr int kLast = kChunksPerBlock - 1;

  static HW_DEVICE Left load_checkpoint(const uint4* operand) {
    const uint4 x = __ldcs(operand + lane_id());
    return {{{x.x, x.y, x.z, x.w}}};
  }

  static HW_DEVICE PerRow decay_of(const PerRow& total) {
    return {{exp2_fast(total.x[0]), exp2_fast(total.x[1])}};
  }

  static HW_DEVICE Fragment decay_to_end(const Fragment& g, const PerRow& total) {
    return generate([&](int i) { return exp2_fast(total[i] - g[i]); });
  }

  HW_DEVICE void read_values(const Left& s, const Left& ds, int value) {
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) {
      multiply(outer_[c].q, s, load<Right>(values_.d_o, kChunk * c, value));
      multiply(outer_[c].a, s, load<Right>(values_.dv, kChunk * c, value));
      multiply(outer_[c].b, ds, load<Right>(values_.errors, kChunk * c, value));
    }
  }

  HW_DEVICE Fragment unit_keys(int c) const {
    return widen<T>(load_transposed<Left>(tiles_.k, kChunk * c)) * block_.k_scale.chunk(c);
  }

  HW_DEVICE void carry_writes_forward(int c, const Fragment& g, const PerRow& total, PerRow& leaving) {
    const PerRow decay = decay_of(total);
    const auto b = Precision::round(unit_keys(c) * block_.beta.chunk(c) * decay_to_end(g, total));
    const Fragment rounded = widen(b);
    leaving = {{leaving.x[0] * decay.x[0], leaving.x[1] * decay.x[1]}};
#pragma unroll
    for (int other = 0; other < kChunksPerBlock; ++other) {
      Roles<Fragment>& outer = outer_[other];
      if (other > c) {
        outer.q = outer.q * decay;
        outer.a = outer.a * decay;
        push_to_readers(outer.q, outer.a, b, values_.scores(other, c));
      } else if (other == c) {
#pragma unroll
        for (int i = 0; i < Fragment::kElements; ++i) {
          leaving.x[Fragment::row_slot(i)] += rounded[i] * outer.b[i];
        }
      }
    }
  }

  // Also moves the earlier chunks up, so that the next to finish is always in the last place.
  HW_DEVICE void carry_reads_back(int c, const Operands<Precision>& operand, const PerRow& decay) {
#pragma unroll
    for (int place = kLast; place > 0; --place) {
      const int earlier = c - 1 - (kLast - place);
      if (earlier < 0) break;
      outer_[place] = {outer_[place - 1].q, outer_[place - 1].a, outer_[place - 1].b * decay};
      push_to_writers(outer_[place].b, operand, values_.scores(c, earlier));
    }
  }

  // Returns the chunk's balance.
  HW_DEVICE Fragment finish_chunk(int c, const Fragment& g, const PerRow& total) {
    const Fragment k = unit_keys(c);
    const Roles<Fragment> x{widen<T>(load_transposed<Left>(tiles_.q, kChunk * c)) * block_.q_scale.chunk(c),
                            generate([&](int i) { return -k[i]; }), k * block_.beta.chunk(c)};
    // A token's pair with itself does not decay, so it stays out of the balance.
    const PerColumn own_score = block_.own_score.chunk(c);
    ChunkGradients sums{.d = {.q = x.b * own_score, .b = x.q * own_score}};

    const bool mild = __all_sync(kAllLanes, fminf(total.x[0], total.x[1]) > kMildest);
    if (!mild) add_steep_pairs(sums, x, g, values_.scores(c, c));
    const Fragment from_start = generate([&](int i) { return exp2_fast(g[i]); });
    const Fragment to_end = decay_to_end(g, total);
    const Operands<Precision> operand{Precision::round(x.q * from_start), Precision::round(x.a * from_start),
                                      Precision::round(x.b * to_end)};
    if (mild) add_mild_pairs(sums, outer_[kLast], operand, x.b, g, values_.scores(c, c));
    sums.add(outer_[kLast], operand, from_start, to_end);
    carry_reads_back(c, operand, decay_of(total));

    const PerColumn beta = block_.beta.chunk(c);
    const Fragment dk = generate([&](int i) { return beta[i] * sums.d.b[i] - sums.d.a[i]; });
    __syncwarp();  // all have read q, k and the gate
    store_transposed(narrow<T>(sums.d.q * block_.q_scale.chunk(c)), tiles_.q, kChunk * c);
    store_transposed(narrow<T>(dk * block_.k_scale.chunk(c)), tiles_.k, kChunk * c);
    add_column_sums(k * sums.d.b, tiles_.dbeta, c);
    return sums.balance;
  }

  // At each step two lanes split their columns between them, and add up what the other held.
  static HW_DEVICE void add_column_sums(const Fragment& a, PerToken& to, int c) {
    const auto column = [&](int slot) {
      return a[Fragment::element(0, slot)] + a[Fragment::element(1, slot)];
    };
    const auto split = [](float first, float second, int distance) {
      const bool upper = (lane_id() & distance) != 0;
      return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
    };
    float sum = split(split(column(0), column(2), 16), split(column(1), column(3), 16), 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if ((lane_id() & 4) == 0) to[kChunk * c + 4 * (lane_id() % 4) + lane_id() / 8] += sum;
  }

  BlockTiles& block_;
  ValueTiles<Precision>& values_;
  ChannelTiles& tiles_;
  Roles<Fragment> outer_[kChunksPerBlock];
  Fragment states_;  // dS' S^T, for its diagonal
};

}  // namespace headwater::delta::cuda::chunked
