// The solves, a chunk of one head to a block and 16 tokens to a warp.
//
//   forward:   x (A_i + lamb) = scale q,      o = x C_i
//   backward:  y (A_i + lamb) = d_o C_i^T,    dq = scale y,    dlamb = -sum x y
//
// Where a few directions hold nearly all of the keys, x is large in the others, and fp16's rounding of it and
// of the states can swamp o. Each warp leaves an estimate of that error for verdicts.cu.
#include "cuda/launch.h"
#include "ops/mesa/cuda/fast/system.cuh"

namespace headwater::mesa::cuda::fast {
namespace {

// The most that x's rounding may change o. That of the states adds about twice as much.
constexpr float kMostOutputChange = 1e-3F;
// The most that the condition number may be, as the solve meets it.
constexpr float kMostCondition = 128.0F;
// The most by which noise in the backward right-hand side may gain more than its signal.
constexpr float kMostNoiseGain = 8.0F;

template <int kCount>
class ChunkSolver {
 public:
  HW_DEVICE explicit ChunkSolver(const Params& params) : params_(params), problem_(params.problem) {}

  HW_DEVICE void forward() {
    Rows<kCount> q = begin(params_.q);
    if (problem_.qk_l2norm) q.normalise();
    const PerRow length = q.lengths() * problem_.scale;
    prefetch_record(checkpoint_of_values());
    const Solve<kCount> solve(system_, problem_, q, strip_);
    report(solve);

    Rows<kCount> x = round(solve);
    Rows<kCount> remainder(x.unit * kLastPlace, [&](int n) {
      const Fragment exact = solve.x(n);
      return generate([&](int i) { return fmaf(-x.unit[i], x.at(n, i), exact[i]); });
    });
    __syncthreads();  // the solutions are used up
    fetch_record(system_.key_value, checkpoint_of_values());

    const PerRow gain = x.lengths();
    const PerRow condition = gain * solve.stiffness;
    x.unit = x.unit * length;
    remainder.unit = remainder.unit * length;
    if (params_.forward.solved) keep(params_.forward, x, gain);
    wait_for_copies();
    __syncthreads();

    const auto [change, sizes] = read_out(x, remainder);
    const float blurred = warp_norm(sizes * condition) / kMostCondition;
    estimate(params_.forward, solve, warp_norm(sizes), max_or_nan(change / kMostOutputChange, blurred));
  }

  HW_DEVICE void backward() {
    const Solved<kCount>& saved = solved(params_.forward);
    fetch_record(system_.key_value, checkpoint_of_values());
    const Rows<kCount> d_o = begin(params_.d_o);
    const PerRow through_values = through_entering(system_.key_value, d_o, saved.rows.get(strip_));
    const Rows<kCount> b = right_hand_side(d_o);
    const PerRow length = b.lengths();
    __syncthreads();  // the solutions take key_value's place
    const Solve<kCount> solve(system_, problem_, b, strip_);

    Rows<kCount> y = round(solve);
    y.unit = y.unit * length;
    estimate(params_.backward, solve, warp_norm(y.lengths()),
             warp_norm(length * get_values(saved.notes, strip_)) / kMostNoiseGain);
    const Rows<kCount> x = saved.rows.get(strip_);
    const PerRow through_keys = through_entering(system_.key_key, y, x);
    keep(params_.backward, y, system_.entry_decay(strip_) * per_row([&](int r) {
                                return through_values.x[r] - through_keys.x[r];
                              }));
    sum_dlamb(x, y);
    write_dq(solve, length * problem_.scale);
  }

 private:
  static constexpr float kLastPlace = 0x1p-10F;  // of fp16's numbers from 1 to 2

  HW_DEVICE Solved<kCount>& solved(const Records& records) const {
    return own_record<Solved<kCount>>(records.solved);
  }
  HW_DEVICE Checkpoint<kCount>& checkpoint_of_values() const {
    return own_record<Checkpoint<kCount>>(params_.forward.key_value);
  }

  // Loads the system, and returns this warp's rows of the tensor.
  HW_DEVICE Rows<kCount> begin(const TokenView& tensor) {
    const RawRows<kCount> raw(tensor, tokens_, head_, strip_);
    system_.load(params_, tokens_, head_, strip_);
    const Rows<kCount> rows = raw.convert(problem_.q.dtype);
    wait_for_copies();
    __syncthreads();
    return rows;
  }

  static HW_DEVICE Rows<kCount> round(const Solve<kCount>& solve) {
    Fragment exact[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) exact[n] = solve.x(n);
    return Rows<kCount>(exact);
  }

  HW_DEVICE void keep(const Records& records, const Rows<kCount>& rows, const PerRow& notes) const {
    solved(records).rows.put(strip_, rows);
    put_values(solved(records).notes, strip_, notes);
  }

  HW_DEVICE void estimate(const Records& records, const Solve<kCount>& solve, float size, float error) const {
    const bool broke_down =
        __any_sync(kAllLanes, fmaxf(solve.stiffness.x[0], solve.stiffness.x[1]) == INFINITY);
    if (lane_id() == 0)
      records.estimates[std::int64_t{blockIdx.x} * kStrips + strip_] = {size, broke_down ? INFINITY : error};
  }

  HW_DEVICE void report(const Solve<kCount>& solve) const {
    if (!params_.steps || lane_id() % 4 != 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = strip_ * kFragmentSize + Fragment::row(2 * r);
      if (token >= tokens_.length) continue;
      *params_.steps.at<int>(tokens_.batch, tokens_.begin + token, head_) =
          static_cast<int>(solve.steps.x[r]);
      *params_.residuals.at<float>(tokens_.batch, tokens_.begin + token, head_) = solve.residual.x[r];
    }
  }

  struct ReadOut {
    float change;  // the norm of the remainder's share
    PerRow sizes;
  };

  // Reads out what x's rounding lost, and then x, adding the first to the second.
  HW_DEVICE ReadOut read_out(const Rows<kCount>& x, const Rows<kCount>& remainder) const {
    const auto& state = system_.key_value;
    Rows<kCount> rows = remainder, other = x;
    ReadOut result{};
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      Fragment o[kCount];
      const PerRow unit = rows.unit * system_.apply(o, rows.x, strip_, state.matrix.down_columns(),
                                                    state.unit, system_.k, system_.v);
      const PerRow squares = row_sums<kCount>([&](int n, int i) { return o[n][i] * o[n][i]; });
      result.sizes = unit * per_row([&](int r) { return root(squares.x[r]); });
      if (pass == 0) {
        result.change = warp_norm(result.sizes);
        rows = other;
        other = Rows<kCount>(o);
        other.unit = other.unit * unit;
      } else if (params_.o) {
#pragma unroll
        for (int n = 0; n < kCount; ++n)
          o[n] = generate([&](int i) { return fmaf(unit[i], o[n][i], other.unit[i] * other.at(n, i)); });
        write_rows(params_.o, tokens_, head_, strip_, o);
      }
    }
    return result;
  }

  HW_DEVICE Rows<kCount> right_hand_side(const Rows<kCount>& d_o) const {
    const auto& state = system_.key_value;
    Fragment sums[kCount];
    const PerRow unit =
        system_.apply(sums, d_o.x, strip_, state.matrix.along_rows(), state.unit, system_.v, system_.k);
    Rows<kCount> b(sums);
    b.unit = b.unit * unit * d_o.unit;
    return b;
  }

  // x . (state rows)
  HW_DEVICE PerRow through_entering(const Checkpoint<kCount>& state, const Rows<kCount>& rows,
                                    const Rows<kCount>& x) const {
    Fragment sums[kCount];
    multiply_all(sums, rows.x, state.matrix.along_rows());
    return x.dot(sums) * state.unit * rows.unit;
  }

  HW_DEVICE void write_dq(const Solve<kCount>& solve, const PerRow& factor) const {
    Rows<kCount> q;
    if (problem_.qk_l2norm) q = RawRows<kCount>(params_.q, tokens_, head_, strip_).convert(problem_.q.dtype);
    Fragment dq[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) dq[n] = solve.x(n) * factor;
    if (problem_.qk_l2norm) q.pull_back(dq, q.normalise());
    write_rows(params_.dq, tokens_, head_, strip_, dq);
  }

  HW_DEVICE void sum_dlamb(const Rows<kCount>& x, const Rows<kCount>& y) const {
    constexpr int kWidth = kCount * kFragmentSize;
    auto& sums = reinterpret_cast<float(&)[kStrips][kWidth]>(system_.v);
    const PerRow units = x.unit * y.unit;
    __syncthreads();  // the sums take the values' place
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      put_column_sums(sums[strip_] + n * kFragmentSize,
                      generate([&](int i) { return units[i] * x.at(n, i) * y.at(n, i); }));
    __syncthreads();
    if (const int c = static_cast<int>(threadIdx.x); c < problem_.key_dim)
      params_.sums.d_lamb[std::int64_t{blockIdx.x} * problem_.key_dim + c] =
          -(sums[0][c] + sums[1][c] + sums[2][c] + sums[3][c]);
  }

  const Params& params_;
  const Problem& problem_;
  System<kCount>& system_ = shared_memory<System<kCount>>();
  const Span& tokens_ = system_.place.block.span;
  const int& head_ = system_.place.head;
  const int strip_ = warp_id();
};

template <int kCount, bool kBackward>
__global__ void __launch_bounds__(kChunkThreads, 2) solve_kernel(const __grid_constant__ Params params) {
  if (!shared_memory<System<kCount>>().place.find(params.problem)) return;
  ChunkSolver<kCount> solver(params);
  if constexpr (kBackward) {
    solver.backward();
  } else {
    solver.forward();
  }
}

template <int kCount>
void launch_width(const Params& params, bool backward, cudaStream_t stream) {
  static_assert(sizeof(System<kCount>) <= kPortableSharedBytes);
  const Problem& problem = params.problem;
  launch(backward ? solve_kernel<kCount, true> : solve_kernel<kCount, false>,
         {"MesaNet's solves", problem.sequences.block_capacity(kChunk) * problem.heads, kChunkThreads,
          sizeof(System<kCount>), stream},
         params);
}

}  // namespace

void launch_solves(const Params& params, bool backward, cudaStream_t stream) {
  (fragments_of(params.problem) == 4 ? launch_width<4> : launch_width<8>)(params, backward, stream);
}

}  // namespace headwater::mesa::cuda::fast
