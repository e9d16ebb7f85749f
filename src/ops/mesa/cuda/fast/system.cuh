// A chunk's linear systems in shared memory, and one warp's conjugate gradients for 16 of its tokens.
//
// No token's own states are ever formed. With G the sum of log decays from the chunk's start, and A and C the
// states that enter it, they act on a row p of token i as
//
//   p A_i = exp(G_i) p A + sum_{j <= i} exp(G_i - G_j) beta_j (p . k_j) k_j
//   p C_i = exp(G_i) p C + sum_{j <= i} exp(G_i - G_j) beta_j (p . k_j) v_j
#pragma once

#include "ops/mesa/cuda/fast/chunk.cuh"

namespace headwater::mesa::cuda::fast {

template <int kCount>
struct System {
  Checkpoint<kCount> key_key, key_value;
  ChunkRows<kCount> k;
  ChunkRows<kCount> v;  // its room holds the residuals during a solve
  SharedTimeline timeline;
  ColumnVector<kCount * kFragmentSize> lamb;
  ColumnVector<kChunk> notes;  // for which a solve leaves no registers

  // All but v, by the whole block. It is ready after wait_for_copies() and a barrier.
  HW_DEVICE void load(const Params& params, const Span& tokens, int head, int strip) {
    const Problem& problem = params.problem;
    const std::int64_t block = blockIdx.x / problem.heads;
    const RawRows<kCount> raw_keys(params.k, tokens, head, strip);
    fetch_record(key_key, record<Checkpoint<kCount>>(params.forward.key_key, problem, block, head));
    fetch_record(key_value, record<Checkpoint<kCount>>(params.forward.key_value, problem, block, head));
    if (strip == 0) timeline.fill(problem, tokens, head);
    if (const int channel = static_cast<int>(threadIdx.x); channel < kCount * kFragmentSize)
      lamb.at(channel) = channel < problem.key_dim
                             ? load_float(problem.lamb, problem.lamb.offset(0, 0, head, channel))
                             : 0.0F;

    Rows<kCount> keys = raw_keys.convert(problem.q.dtype);
    if (problem.qk_l2norm) keys.normalise();
    k.put(strip, keys);
  }

  HW_DEVICE PerRow entry_decay(int strip) const {
    const PerRow log2_decay = get_values(timeline.log2_decay, strip);
    return per_row([&](int r) { return exp2_fast(log2_decay.x[r]); });
  }

  // sums = p times the token's own state, which is `state` on entry and gains left_j right_j^T. Returns the
  // unit of the sums, which leaves out p's.
  template <typename State>
  HW_DEVICE PerRow apply(Fragment (&sums)[kCount], const Left (&p)[kCount], int strip, State state,
                         float state_unit, const ChunkRows<kCount>& left,
                         const ChunkRows<kCount>& right) const {
    constexpr float kNegligible = 0x1p-20F;  // a weight this far below the state's unit
    const PerRow entering = entry_decay(strip) * state_unit;
    const Rows<kStrips> weights = pair_weights(p, strip, left, right, entering * kNegligible);
    const PerRow ratio =
        entering * per_row([&](int r) { return reciprocal(power_below(weights.unit.x[r])); });
    __syncwarp();  // or the products start while the weights still take their registers
    multiply_all(sums, p, state);
#pragma unroll
    for (int n = 0; n < kCount; ++n) sums[n] = sums[n] * ratio;
    multiply_all(sums, weights.x, right.matrix.down_columns());
    return weights.unit;
  }

 private:
  HW_DEVICE Rows<kStrips> pair_weights(const Left (&p)[kCount], int strip, const ChunkRows<kCount>& left,
                                       const ChunkRows<kCount>& right, const PerRow& floor) const {
    Fragment dots[kStrips];
    multiply_all(dots, p, left.matrix.along_rows());
    const PerRow own = get_values(timeline.log2_decay, strip);
    const int ahead = strip * kFragmentSize + Fragment::row(0) - Fragment::column(0);
#pragma unroll
    for (int n = 0; n < kStrips; ++n) {
      const int column = n * kFragmentSize;
      const PerColumn theirs = timeline.log2_decay.load(column);
      const PerColumn strength =
          timeline.beta.load(column) * left.units.load(column) * right.units.load(column);
      dots[n] = generate([&](int i) {
        const bool seen = column + i / 4 * 8 + i % 2 - 8 * Fragment::row_slot(i) <= ahead;
        return seen ? dots[n][i] * strength[i] * exp2_fast(own[i] - theirs[i]) : 0.0F;
      });
    }
    return Rows<kStrips>(dots, floor);
  }
};

// Solves x (A_i + diag(lamb)) = b for each row, with b scaled to length 1. A row stops by itself, and the
// warp with its last. The residual and the direction are fp16, and are scaled up as they shrink.
template <int kCount>
struct Solve {
  Fragment x[kCount];
  PerRow steps;
  PerRow residual;   // relative to b
  PerRow stiffness;  // the largest eigenvalue that the steps have met
  bool broke_down = false;

  HW_DEVICE Solve(System<kCount>& system, const Problem& problem, const Rows<kCount>& b, int strip) {
    auto& r = system.v.matrix;
#pragma unroll
    for (int n = 0; n < kCount; ++n) r.park(strip, n, b.x[n]);
    Rows<kCount> p = b;
    PerRow squares = b.squares();
    PerRow unit = per_row(
        [&](int row) { return squares.x[row] == 0.0F ? 0.0F : rsqrtf(squares.x[row]); });  // of r and p
    residual = per_row([&](int row) { return squares.x[row] == 0.0F ? 0.0F : 1.0F; });

#pragma unroll 1
    for (int step = 0; step < problem.max_steps; ++step) {
      const auto goes_on = [&](int row) { return residual.x[row] > problem.tolerance; };
      if (!__any_sync(kAllLanes, goes_on(0) || goes_on(1))) break;

      Fragment z[kCount];
      const PerRow z_unit = system.apply(z, p.x, strip, system.key_key.matrix.along_rows(),
                                         system.key_key.unit, system.k, system.k);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const PerColumn lamb = system.lamb.load(n * kFragmentSize);
        z[n] = generate([&](int i) { return fmaf(lamb[i], p.at(n, i), z_unit[i] * z[n][i]); });
      }
      const PerRow curvature = row_sums<kCount>([&](int n, int i) { return p.at(n, i) * z[n][i]; });
      const PerRow alpha = per_row(
          [&](int row) { return goes_on(row) ? __fdividef(squares.x[row], curvature.x[row]) : 0.0F; });
      const PerRow growth =
          per_row([&](int row) { return goes_on(row) ? kResidualLength * rsqrtf(squares.x[row]) : 1.0F; });

      const PerRow advance = alpha * unit;
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const Fragment before = widen<fp16>(r.parked(strip, n));
        x[n] = generate([&](int i) { return fmaf(advance[i], p.at(n, i), x[n][i]); });
        z[n] = generate([&](int i) { return growth[i] * fmaf(-alpha[i], z[n][i], before[i]); });
        r.park(strip, n, narrow<fp16>(z[n]));
      }
      const PerRow next_squares = row_sums<kCount>([&](int n, int i) { return z[n][i] * z[n][i]; });
      const PerRow carry = per_row([&](int row) {
        return goes_on(row) ? __fdividef(next_squares.x[row], growth.x[row] * squares.x[row]) : 0.0F;
      });
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        p.x[n] = narrow<fp16>(generate([&](int i) { return fmaf(carry[i], p.at(n, i), z[n][i]); }));

#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (!goes_on(row)) continue;
        broke_down |= !(curvature.x[row] > 0.0F && next_squares.x[row] < INFINITY);
        stiffness.x[row] = fmaxf(stiffness.x[row], reciprocal(alpha.x[row]));
        steps.x[row] += 1.0F;
        squares.x[row] = next_squares.x[row];
        unit.x[row] = __fdividef(unit.x[row], growth.x[row]);
        residual.x[row] = broke_down ? 0.0F : unit.x[row] * sqrtf(next_squares.x[row]);
      }
    }
  }

 private:
  static constexpr float kResidualLength = 16.0F;
};

}  // namespace headwater::mesa::cuda::fast
