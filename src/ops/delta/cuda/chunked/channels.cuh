// The gradients of q, k, the gate and beta for 16 key channels of one block, by one warp.
//
// Fragments have channels for rows and tokens for columns. Each chunk gathers three products: its readers'
// with all that was written before the chunk, and its writers' with all that reads after it. They start from
// the states at the block's ends and are carried towards the chunk, Horner-wise, one chunk's decay at a time.
// No factor on the way exceeds 1.
#pragma once

#include "ops/delta/cuda/chunked/pairs.cuh"
#include "ops/delta/cuda/chunked/timeline.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T>
class Channels {
 public:
  HW_DEVICE Channels(BlockTiles& block, ChannelTiles& tiles) : block_(block), tiles_(tiles) {}

  // S dO^T, S dV^T and dS' E^T over the slice in shared memory. The checkpoints are those of its first
  // values.
  HW_DEVICE void read_states(const uint4* state, const uint4* d_state, int stride, int values) {
#pragma unroll
    for (int first = 0; first < kSlice; first += kPanel) {
      if (first >= values) break;
      Left s[kPanel / kFragmentSize], ds[kPanel / kFragmentSize];
#pragma unroll
      for (int n = 0; n < kPanel / kFragmentSize; ++n) {
        s[n] = load_checkpoint(state + (first / kFragmentSize + n) * stride);
        ds[n] = load_checkpoint(d_state + (first / kFragmentSize + n) * stride);
      }
#pragma unroll
      for (int n = 0; n < kPanel / kFragmentSize; ++n)
        read_values(transpose(s[n]), transpose(ds[n]), first + n * kFragmentSize);
    }
  }

  // Leaves dq and dk in their tiles, and adds to dbeta. g holds the tokens' log decays, and then their
  // gradients.
  HW_DEVICE void differentiate(Fragment (&g)[kChunksPerBlock]) {
    PerRow total[kChunksPerBlock];
    // What every decay in the block owes to the state that leaves it: the row sums of S' dS'.
    PerRow carry = holds_diagonal() ? diagonal(states_) : PerRow{};
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) {
      total[c] = running_sum<false>(g[c]);
      carry_writes_forward(c, g[c], total[c], carry);
    }
    carry = {{sum_over_row(carry.x[0]), sum_over_row(carry.x[1])}};
#pragma unroll
    for (int c = kChunksPerBlock - 1; c >= 0; --c) {
      g[c] = finish_chunk(c, g[c], total[c]);
      carry = running_sum<true>(g[c], carry);
    }
  }

 private:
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
    multiply(states_, s, as_right(ds));
#pragma unroll
    for (int c = 0; c < kChunksPerBlock; ++c) {
      multiply(outer_[c].q, s, load<Right>(block_.d_o, kChunk * c, value));
      multiply(outer_[c].a, s, load<Right>(block_.dv, kChunk * c, value));
      multiply(outer_[c].b, ds, load<Right>(block_.errors, kChunk * c, value));
    }
  }

  HW_DEVICE Fragment unit_keys(int c) const {
    return widen<T>(load_transposed<Left>(tiles_.k, kChunk * c)) * block_.k_scale.chunk(c);
  }

  HW_DEVICE void carry_writes_forward(int c, const Fragment& g, const PerRow& total, PerRow& leaving) {
    const PerRow decay = decay_of(total);
    const Left b = narrow(unit_keys(c) * block_.beta.chunk(c) * decay_to_end(g, total));
    const Fragment rounded = widen(b);
    leaving = {{leaving.x[0] * decay.x[0], leaving.x[1] * decay.x[1]}};
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i)
      leaving.x[Fragment::row_slot(i)] += rounded[i] * outer_[c].b[i];
#pragma unroll
    for (int later = c + 1; later < kChunksPerBlock; ++later) {
      Roles<Fragment>& to = outer_[later];
      to.q = to.q * decay;
      to.a = to.a * decay;
      push_to_readers(to.q, to.a, b, block_.q_scores(later, c), block_.a_scores(later, c));
    }
  }

  HW_DEVICE void carry_reads_back(int c, const Roles<Left>& operand, const PerRow& decay) {
#pragma unroll
    for (int earlier = 0; earlier < c; ++earlier) {
      Fragment& to = outer_[earlier].b;
      to = to * decay;
      push_to_writers(to, operand.q, operand.a, block_.q_scores(c, earlier), block_.a_scores(c, earlier));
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
    if (!mild) add_steep_pairs(sums, x, g, block_.q_scores(c, c), block_.a_scores(c, c));
    const Fragment from_start = generate([&](int i) { return exp2_fast(g[i]); });
    const Fragment to_end = decay_to_end(g, total);
    const Roles<Left> operand{narrow(x.q * from_start), narrow(x.a * from_start), narrow(x.b * to_end)};
    if (mild) add_mild_pairs(sums, outer_[c], operand, x.b, g, block_.q_scores(c, c), block_.a_scores(c, c));
    carry_reads_back(c, operand, decay_of(total));
    sums.add(outer_[c], operand, from_start, to_end);

    const PerColumn beta = block_.beta.chunk(c);
    const Fragment dk = generate([&](int i) { return beta[i] * sums.d.b[i] - sums.d.a[i]; });
    __syncwarp();  // all have read q and k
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
  ChannelTiles& tiles_;
  Roles<Fragment> outer_[kChunksPerBlock];
  Fragment states_;  // S dS'^T, for its diagonal
};

}  // namespace headwater::delta::cuda::chunked
