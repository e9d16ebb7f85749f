// The solves, a chunk of one head to a block and 16 tokens to a warp.
//
//   forward:   x (A_i + lamb) = scale q,      o = x C_i
//   backward:  y (A_i + lamb) = d_o C_i^T,    dq = scale y,    dlamb = -sum x y
//
// Where a few directions hold nearly all of the keys, x is large in the others, and fp16's rounding of it and
// of the states can swamp o. Each warp estimates that error, and marks its head as doubtful if it is too
// large.
#include "cuda/launch.h"
#include "ops/mesa/cuda/fast/system.cuh"

namespace headwater::mesa::cuda::fast {
namespace {

// The most that x's rounding may change o. That of the states adds about twice as much.
constexpr float kMostOutputChange = 1e-3F;
// The most that the condition number may be, as the solve meets it.
constexpr float kMostCondition = 128.0F;
// The most by which noise in the backward right-hand side may gain more than its signal.
constexpr float kMostNoiseGain = 12.0F;

template <int kCount>
class ChunkSolver {
 public:
  HW_DEVICE ChunkSolver(const Params& params, const Block& block)
      : params_(params), problem_(params.problem), block_(block) {}

  HW_DEVICE void forward() {
    Rows<kCount> q = begin(params_.q);
    prefetch<kFragmentSize>(window(params_.v, block_.span, head_).from_row(strip_ * kFragmentSize));
    if (problem_.qk_l2norm) q.normalise();
    const PerRow length = q.lengths() * problem_.scale;
    const Solve<kCount> solve(system_, problem_, q, strip_);
    report(solve);

    Rows<kCount> x(solve.x);
    Fragment lost[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      lost[n] = generate([&](int i) { return fmaf(-x.unit[i], x.at(n, i), solve.x[n][i]); });
    Rows<kCount> remainder(lost);
    const PerRow gain = x.lengths();
    const PerRow condition = gain * solve.stiffness;
    x.unit = x.unit * length;
    remainder.unit = remainder.unit * length;
    if (params_.forward.solved) keep(params_.forward, x, gain);

    load_values();
    const bool doubt = solve.broke_down || condition.x[0] > kMostCondition || condition.x[1] > kMostCondition;
    const bool doubtful = mark(read_out(x, remainder) || doubt);
    if (params_.forward.solved && lane_id() == 0)
      solved(params_.forward).doubtful[strip_] = static_cast<int>(doubtful);
  }

  HW_DEVICE void backward() {
    const Solved<kCount>& saved = solved(params_.forward);
    const Rows<kCount> d_o = begin(params_.d_o);
    load_values();
    put_values(system_.notes, strip_, through_entering(system_.key_value, d_o, saved.rows.get(strip_)));
    const Rows<kCount> b = right_hand_side(d_o);
    const PerRow length = b.lengths();
    __syncthreads();  // the values are used up
    const Solve<kCount> solve(system_, problem_, b, strip_);

    Rows<kCount> y(solve.x);
    y.unit = y.unit * length;
    const float noise = warp_norm(length * get_values(saved.notes, strip_));
    mark(solve.broke_down || saved.doubtful[strip_] != 0 || noise > kMostNoiseGain * warp_norm(y.lengths()));
    write_dq(solve.x, length * problem_.scale);

    const Rows<kCount> x = saved.rows.get(strip_);
    const PerRow through_values = get_values(system_.notes, strip_);
    const PerRow through_keys = through_entering(system_.key_key, y, x);
    keep(params_.backward, y, system_.entry_decay(strip_) * per_row([&](int r) {
                                return through_values.x[r] - through_keys.x[r];
                              }));
    sum_dlamb(x, y);
  }

 private:
  HW_DEVICE Solved<kCount>& solved(const Records& records) const {
    return static_cast<Solved<kCount>*>(records.solved)[blockIdx.x];
  }

  // Loads the system, and returns this warp's rows of the tensor.
  HW_DEVICE Rows<kCount> begin(const TokenView& tensor) {
    const RawRows<kCount> raw(tensor, block_.span, head_, strip_);
    system_.load(params_, block_.span, head_, strip_);
    const Rows<kCount> rows = raw.convert(problem_.q.dtype);
    wait_for_copies();
    __syncthreads();
    return rows;
  }

  HW_DEVICE void load_values() {
    const Rows<kCount> values =
        RawRows<kCount>(params_.v, block_.span, head_, strip_).convert(problem_.q.dtype);
    __syncwarp();  // the warp's residuals are used up
    system_.v.put(strip_, values);
    __syncthreads();
  }

  HW_DEVICE void keep(const Records& records, const Rows<kCount>& rows, const PerRow& notes) const {
    solved(records).rows.put(strip_, rows);
    put_values(solved(records).notes, strip_, notes);
  }

  HW_DEVICE bool mark(bool doubt) const {
    const bool doubtful = __any_sync(kAllLanes, doubt);
    if (doubtful && lane_id() == 0) params_.doubtful[block_.sequence * problem_.heads + head_] = 1;
    return doubtful;
  }

  HW_DEVICE void report(const Solve<kCount>& solve) const {
    if (!params_.steps || lane_id() % 4 != 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = strip_ * kFragmentSize + Fragment::row(2 * r);
      if (token >= block_.span.length) continue;
      *params_.steps.at<int>(block_.span.batch, block_.span.begin + token, head_) =
          static_cast<int>(solve.steps.x[r]);
      *params_.residuals.at<float>(block_.span.batch, block_.span.begin + token, head_) = solve.residual.x[r];
    }
  }

  // Writes o, and returns whether the part of it that x's rounding would have lost is too large.
  HW_DEVICE bool read_out(const Rows<kCount>& x, const Rows<kCount>& remainder) const {
    const auto read = [&](Fragment(&sums)[kCount], const Rows<kCount>& rows) {
      const auto& state = system_.key_value;
      return rows.unit * system_.apply(sums, rows.x, strip_, state.matrix.down_columns(), state.unit,
                                       system_.k, system_.v);
    };
    Fragment lost[kCount];
    const PerRow lost_unit = read(lost, remainder);
    Rows<kCount> change(lost);
    change.unit = change.unit * lost_unit;

    __syncwarp();  // or both products run at once
    Fragment o[kCount];
    const PerRow unit = read(o, x);
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      o[n] = generate([&](int i) { return fmaf(unit[i], o[n][i], change.unit[i] * change.at(n, i)); });
    if (params_.o) write_rows(params_.o, block_.span, head_, strip_, o);
    return warp_norm(change.lengths()) > kMostOutputChange * warp_norm(Rows<kCount>(o).lengths());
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

  HW_DEVICE void write_dq(const Fragment (&y)[kCount], const PerRow& factor) const {
    Rows<kCount> q;
    if (problem_.qk_l2norm)
      q = RawRows<kCount>(params_.q, block_.span, head_, strip_).convert(problem_.q.dtype);
    Fragment dq[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) dq[n] = y[n] * factor;
    if (problem_.qk_l2norm) q.pull_back(dq, q.normalise());
    write_rows(params_.dq, block_.span, head_, strip_, dq);
  }

  HW_DEVICE void sum_dlamb(const Rows<kCount>& x, const Rows<kCount>& y) const {
    constexpr int kWidth = kCount * kFragmentSize;
    auto& sums = reinterpret_cast<float(&)[kStrips][kWidth]>(system_.v);
    const PerRow units = x.unit * y.unit;
    __syncthreads();  // the sums take the values' place
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const int upper = Fragment::element(0, slot), lower = Fragment::element(1, slot);
        const float sum = sum_lanes<8>(
            units.x[0] * x.at(n, upper) * y.at(n, upper) + units.x[1] * x.at(n, lower) * y.at(n, lower), 4);
        if (lane_id() < 4) sums[strip_][n * kFragmentSize + Fragment::column(upper)] = sum;
      }
    }
    __syncthreads();
    if (const int c = static_cast<int>(threadIdx.x); c < problem_.key_dim)
      params_.sums.d_lamb[std::int64_t{blockIdx.x} * problem_.key_dim + c] =
          -(sums[0][c] + sums[1][c] + sums[2][c] + sums[3][c]);
  }

  const Params& params_;
  const Problem& problem_;
  const Block& block_;
  System<kCount>& system_ = shared_memory<System<kCount>>();
  const int head_ = static_cast<int>(blockIdx.x % problem_.heads);
  const int strip_ = warp_id();
};

template <int kCount, bool kBackward>
__global__ void __launch_bounds__(kChunkThreads, 2) solve_kernel(const __grid_constant__ Params params) {
  const Block block = params.problem.sequences.block(blockIdx.x / params.problem.heads, kChunk);
  if (block.span.length == 0) return;
  ChunkSolver<kCount> solver(params, block);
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
