// A decoding step. With Z = diag(exp g) S, both rules need just two sums over the keys:
//
//   KDA    u = beta (v - Z^T k)    S = Z + k u^T            o = Z^T q + (q . k) u
//   DPLR   u = S^T a               S = Z + k v^T + b u^T    o = Z^T q + (q . k) v + (q . b) u
//
// Moving the state should be the whole cost, so a block's life is kept short. It takes 32 values of one head.
// Each warp takes 32 of its keys and stages them by itself, and one barrier completes all sums, the norms'
// too.
#include "ops/delta/cuda/recurrent/step.h"

#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/decay.cuh"
#include "cuda/overlap.cuh"
#include "headwater/runtime.h"
#include "ops/delta/cuda/recurrent/seat.cuh"
#include "ops/delta/cuda/recurrent/state.cuh"

namespace headwater::delta::cuda::recurrent {
namespace {

constexpr int kMostWarps = kMaxHeadDim / kWarpSize;
constexpr int kRegisters = 80;  // for 24 warps on a multiprocessor; more would spill

using Patch = State<kWarpSize, kPatchLanes>;

// One value's sums over some keys, or over all. q and k are as given, without their norms or the scale.
struct Sums {
  float read;   // Z^T k, or S^T a
  float query;  // Z^T q
  float q_k;
  float q_x;  // q . q, or q . b
  float k_k;  // KDA's alone
};

struct Shared {
  alignas(16) Decay decay[kMaxHeadDim];
  alignas(16) float q[kMaxHeadDim], k[kMaxHeadDim], a[kMaxHeadDim], b[kMaxHeadDim];
  // The warps' sums.
  alignas(16) float read[kMostWarps][kWarpSize], query[kMostWarps][kWarpSize];
  float4 dots[kMostWarps];

  HW_DEVICE Sums total() const {
    const unsigned lane = lane_id();
    Sums sums{};
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      const float4 dot = dots[warp];
      sums = {sums.read + read[warp][lane], sums.query + query[warp][lane], sums.q_k + dot.x,
              sums.q_x + dot.y, sums.k_k + dot.z};
    }
    return sums;
  }
};

template <Rule kRule>
HW_DEVICE void stage_key(Shared& shared, const StepJob& job, const Given<float>& given) {
  const unsigned key = thread_id();
  const float q = shared.q[key] = given.q;
  const float k = shared.k[key] = given.k;
  float g = given.g;
  float4 dots{sum_lanes(q * k)};
  if constexpr (kRule == Rule::kDplr) {
    const LowRank low_rank = LowRank::of(job.key_rate, given.first, given.second);
    shared.a[key] = low_rank.a;
    shared.b[key] = low_rank.b;
    dots.y = sum_lanes(q * low_rank.b);
  } else {
    dots.y = sum_lanes(q * q);
    dots.z = sum_lanes(k * k);
    const GateChannel gate{GateChannel::rate_of(given.a_log), given.first};
    g = gate.log_decay(job.gate_form, job.lower_bound, g);
  }
  shared.decay[key] = Decay::of(g);
  if (key % kWarpSize == 0) shared.dots[key / kWarpSize] = dots;
  __syncwarp();
}

// Turns S into Z, and leaves the warp's two sums for each value.
template <Rule kRule, Quads kQuads>
HW_DEVICE void decay_and_read(Patch& s, Shared& shared, const Seat<kQuads>& seat) {
  float read[kQuad] = {};
  float query[kQuad] = {};
#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    __syncwarp();  // or the compiler hoists the loads of all rows, and spills
    const int key = seat.key + s.key(row);
    const auto decay = quad_at(shared.decay[key]);
    const auto reader = quad_at(kRule == Rule::kDplr ? shared.a[key] : shared.k[key]);
    const auto q = quad_at(shared.q[key]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const float z = decay[i].times(s.rows[row + i][j]);
        read[j] = fmaf(kRule == Rule::kDplr ? s.rows[row + i][j] : z, reader[i], read[j]);
        query[j] = fmaf(z, q[i], query[j]);
        s.rows[row + i][j] = z;
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    read[j] = sum_lanes<kPatchLanes>(read[j], seat.kKeyLaneStep);
    query[j] = sum_lanes<kPatchLanes>(query[j], seat.kKeyLaneStep);
  }
  if (static_cast<unsigned>(seat.key) % kWarpSize != 0) return;
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    shared.read[thread_id() / kWarpSize][seat.lane_of(j)] = read[j];
    shared.query[thread_id() / kWarpSize][seat.lane_of(j)] = query[j];
  }
}

// S += keys x^T, where each lane has the x of its own value.
HW_DEVICE void write(Patch& s, const auto& seat, const float* keys, float own) {
  float x[kQuad];
#pragma unroll
  for (int j = 0; j < kQuad; ++j) x[j] = __shfl_sync(kAllLanes, own, seat.lane_of(j));
#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    const auto key = quad_at(keys[seat.key + s.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) s.rows[row + i][j] = fmaf(key[i], x[j], s.rows[row + i][j]);
    }
  }
}

// Turns Z into the new state, and returns o for the thread's own value.
template <Rule kRule>
HW_DEVICE float finish(Patch& s, const Shared& shared, const StepJob& job, const auto& seat,
                       const Given<float>& given) {
  const Sums sums = shared.total();
  const float v = given.v;
  if constexpr (kRule == Rule::kDplr) {
    write(s, seat, shared.k, v);
    write(s, seat, shared.b, sums.read);
    return job.scale * fmaf(sums.q_x, sums.read, fmaf(sums.q_k, v, sums.query));
  } else {
    const float q_factor = job.qk_l2norm ? rsqrtf(sums.q_x + kL2NormEpsilon) : 1.0F;
    const float k_factor = job.qk_l2norm ? rsqrtf(sums.k_k + kL2NormEpsilon) : 1.0F;
    const float u = activate_beta(given.second, job.beta_activation) * fmaf(-k_factor, sums.read, v);
    write(s, seat, shared.k, k_factor * u);
    return job.scale * q_factor * fmaf(sums.q_k * k_factor, u, sums.query);
  }
}

// A packed sequence may have any number of tokens, so there is a loop all the same.
template <Rule kRule, typename E, Quads kQuads>
__global__ void __maxnreg__(kRegisters) step_forward(const __grid_constant__ StepJob job) {
  __shared__ Shared shared;
  const Seat<kQuads> seat(job);
  wait_for_previous_kernel();
  std::int64_t from = seat.sequence;
  Span span{seat.sequence, 0, 1};
  if (__builtin_expect(!job.simple, 0)) {
    from = job.read.of(seat.sequence);
    span = job.sequences.span(seat.sequence);
  }
  auto row = static_cast<unsigned>(span.batch + span.begin);
  const auto end = static_cast<unsigned>(row + span.length);
  // The token is needed first, and would queue behind the state.
  Inputs<kRule> inputs(job, seat, row, row != end);
  __syncwarp();  // or ptxas swaps the two
  Patch s;
  s.load<E>(job.key_dim, seat, {job.initial_state, kQuads}, from);

#pragma unroll 1
  while (row != end) {
    const Given<float> given = inputs.widen(job);
    stage_key<kRule>(shared, job, given);
    decay_and_read<kRule>(s, shared, seat);
    __syncthreads();
    const float result = finish<kRule>(s, shared, job, seat, given);
    if (threadIdx.x < kWarpSize && seat.own_value < job.value_dim)
      job.o.store(row, opaque(seat.head), opaque(seat.own_value), result);
    if (++row == end) break;
    inputs = Inputs<kRule>(job, seat, row, true);
    __syncthreads();  // every warp is done with this token
  }
  if (!job.final_state) return;
  s.store<E>(job.key_dim, seat, {job.final_state, kQuads},
             job.simple ? seat.sequence : job.write.of(seat.sequence));
}

// The quads that both states have.
Quads common_quads(const Problem& p, const View& from, const View& to) {
  const Quads quads = StateView::of(from ? from : to, p).quads;
  return !to || StateView::of(to, p).quads == quads ? quads : Quads::kNone;
}

template <Rule kRule, typename E>
auto pick(Quads quads) {
  if (quads == Quads::kAlongKeys) return &step_forward<kRule, E, Quads::kAlongKeys>;
  if (quads == Quads::kAlongValues) return &step_forward<kRule, E, Quads::kAlongValues>;
  return &step_forward<kRule, E, Quads::kNone>;
}

}  // namespace

// It rounds differently from the scan, which the batch-invariant mode must then use for every length.
bool is_one_step(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  return sequences.batch * sequences.tokens <= sequences.count && problem.pool.stops() == 1 &&
         !settings().batch_invariant;
}

void step(const Problem& problem, const Forward& results, cudaStream_t stream) {
  const Quads quads = common_quads(problem, problem.initial_state, results.final_state);
  const int slices = ceil_div(problem.value_dim, kWarpSize);
  const Launch shape{.name = "a decoding step",
                     .blocks = problem.sequences.count * problem.value_heads * slices,
                     .threads = ceil_div(problem.key_dim, kWarpSize) * kWarpSize,
                     .stream = stream,
                     .overlaps = true};
  with_rule(problem, [&](auto rule) {
    // Only a pool holds bf16, and it is both states.
    const bool in_bf16 = problem.initial_state.dtype == DType::kBFloat16;
    launch(in_bf16 ? pick<rule(), bf16>(quads) : pick<rule(), float>(quads), shape,
           StepJob(problem, results, slices));
  });
}

}  // namespace headwater::delta::cuda::recurrent
