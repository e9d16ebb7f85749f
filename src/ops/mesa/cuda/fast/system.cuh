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
  Checkpoint<kCount> key_key;
  union {
    Checkpoint<kCount> key_value;
    float4 solutions[kStrips][2 * kCount][kWarpSize];  // during a solve, which has no registers for them
  };
  ChunkRows<kCount> k, v;
  Place place;
  SharedTimeline timeline;
  ColumnVector<kCount * kFragmentSize> lamb;

  // All but key_value, by the whole block. It is ready after wait_for_copies() and a barrier.
  HW_DEVICE void load(const Params& params, const Span& tokens, int head, int strip) {
    const Problem& problem = params.problem;
    const RawRows<kCount> raw_keys(params.k, tokens, head, strip), raw_values(params.v, tokens, head, strip);
    fetch_record(key_key, own_record<Checkpoint<kCount>>(params.forward.key_key));
    if (strip == 0) timeline.fill(problem, tokens, head);
    if (const int channel = static_cast<int>(threadIdx.x); channel < kCount * kFragmentSize)
      lamb.at(channel) = channel < problem.key_dim
                             ? load_float(problem.lamb, problem.lamb.offset(0, 0, head, channel))
                             : 0.0F;

    Rows<kCount> keys = raw_keys.convert(problem.q.dtype);
    if (problem.qk_l2norm) keys.normalise();
    k.put(strip, keys);
    v.put(strip, raw_values.convert(problem.q.dtype));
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
class Solve {
 public:
  PerRow steps;
  PerRow residual;
  PerRow stiffness;  // the largest eigenvalue that the steps have met; infinite if one broke down

  HW_DEVICE Solve(System<kCount>& system, const Problem& problem, const Rows<kCount>& b, int strip)
      : system_(system), strip_(strip), r_(b), p_(b), squares_(b.squares()) {
    unit_ = per_row([&](int row) { return squares_.x[row] == 0.0F ? 0.0F : rsqrtf(squares_.x[row]); });
    residual = per_row([&](int row) { return squares_.x[row] == 0.0F ? 0.0F : 1.0F; });
#pragma unroll
    for (int n = 0; n < kCount; ++n) set_x(n, {});
#pragma unroll 1
    for (int step = 0; step < problem.max_steps; ++step) {
      const bool active[] = {residual.x[0] > problem.tolerance, residual.x[1] > problem.tolerance};
      if (!__any_sync(kAllLanes, active[0] || active[1])) break;
      take_step(active);
    }
  }

  HW_DEVICE Fragment x(int n) const {
    const float4 a = system_.solutions[strip_][2 * n][lane_id()],
                 b = system_.solutions[strip_][2 * n + 1][lane_id()];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

 private:
  static constexpr float kResidualLength = 16.0F;

  HW_DEVICE void set_x(int n, const Fragment& a) const {
    system_.solutions[strip_][2 * n][lane_id()] = {a[0], a[1], a[2], a[3]};
    system_.solutions[strip_][2 * n + 1][lane_id()] = {a[4], a[5], a[6], a[7]};
  }

  HW_DEVICE void take_step(const bool (&active)[2]) {
    const auto if_active = [&](auto value, float otherwise) {
      return per_row([&](int row) { return active[row] ? value(row) : otherwise; });
    };
    Fragment z[kCount];
    const auto& state = system_.key_key;
    const PerRow z_unit =
        system_.apply(z, p_.x, strip_, state.matrix.along_rows(), state.unit, system_.k, system_.k);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const PerColumn lamb = system_.lamb.load(n * kFragmentSize);
      z[n] = generate([&](int i) { return fmaf(lamb[i], p_.at(n, i), z_unit[i] * z[n][i]); });
    }
    const PerRow curvature = row_sums<kCount>([&](int n, int i) { return p_.at(n, i) * z[n][i]; });
    const PerRow alpha =
        if_active([&](int row) { return squares_.x[row] * reciprocal(curvature.x[row]); }, 0.0F);
    const PerRow growth = if_active([&](int row) { return kResidualLength * rsqrtf(squares_.x[row]); }, 1.0F);

    const PerRow advance = alpha * unit_;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Fragment before = x(n);
      set_x(n, generate([&](int i) { return fmaf(advance[i], p_.at(n, i), before[i]); }));
      z[n] = generate([&](int i) { return growth[i] * fmaf(-alpha[i], z[n][i], r_.at(n, i)); });
      r_.x[n] = narrow<fp16>(z[n]);
    }
    const PerRow squares = row_sums<kCount>([&](int n, int i) { return z[n][i] * z[n][i]; });
    const PerRow carry = if_active(
        [&](int row) { return squares.x[row] * reciprocal(growth.x[row] * squares_.x[row]); }, 0.0F);
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      p_.x[n] = narrow<fp16>(generate([&](int i) { return fmaf(carry[i], p_.at(n, i), z[n][i]); }));

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!active[row]) continue;
      const bool sound = curvature.x[row] > 0.0F && squares.x[row] < INFINITY;
      stiffness.x[row] = sound ? fmaxf(stiffness.x[row], reciprocal(alpha.x[row])) : INFINITY;
      steps.x[row] += 1.0F;
      squares_.x[row] = squares.x[row];
      unit_.x[row] *= reciprocal(growth.x[row]);
      residual.x[row] = sound ? unit_.x[row] * root(squares.x[row]) : 0.0F;
    }
  }

  System<kCount>& system_;
  int strip_;
  Rows<kCount> r_, p_;
  PerRow squares_;  // of r
  PerRow unit_;     // of r and p
};

}  // namespace headwater::mesa::cuda::fast
