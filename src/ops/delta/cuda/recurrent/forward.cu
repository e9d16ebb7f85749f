// The recurrence, token by token:
//
//   KDA    Z = diag(exp g) S    e = v - Z^T k    u = beta e    S = Z + k u^T    o = Z^T q + (q . k) u
//   DPLR   e = S^T a            S = diag(exp g) S + k v^T + b e^T               o = S^T q
//
// An element of the state is read once and written at each stop, by the same thread, so it may be updated in
// place. A decoding step has a leaner kernel, in step.cu.
#include <cstdint>

#include "ops/delta/cuda/paths.h"
#include "ops/delta/cuda/recurrent/state.cuh"
#include "ops/delta/cuda/recurrent/step.h"
#include "ops/delta/cuda/recurrent/token.cuh"

namespace headwater::delta::cuda::recurrent {
namespace {

struct Step {
  float e[kQuad];
  float o[kQuad];
};

// Taking o from Z lets one pass over the state feed both sums over keys.
template <int kKeys>
HW_DEVICE Step advance(State<kKeys>& s, const Token<Rule::kKda, kKeys>& token, const Place& place) {
  float z_k[kQuad] = {};
  float z_q[kQuad] = {};
#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    const auto decay = quad_at(token.decay[place.key + s.key(row)]);
    const auto k = quad_at(token.k[place.key + s.key(row)]);
    const auto q = quad_at(token.q[place.key + s.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& z = s.rows[row + i][j];
        z = decay[i].times(z);
        z_k[j] = fmaf(z, k[i], z_k[j]);
        z_q[j] = fmaf(z, q[i], z_q[j]);
      }
    }
  }
  sum_keys(place, z_k);
  sum_keys(place, z_q);

  const auto v = quad_at(token.v[place.value - place.slice_begin]);
  const auto beta = quad_at(token.beta[place.value - place.slice_begin]);
  Step step;
  float u[kQuad];
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    step.e[j] = v[j] - z_k[j];
    u[j] = beta[j] * step.e[j];
    step.o[j] = fmaf(token.q_dot_k, u[j], z_q[j]);
  }

#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    const auto k = quad_at(token.k[place.key + s.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) s.rows[row + i][j] = fmaf(k[i], u[j], s.rows[row + i][j]);
    }
  }
  return step;
}

template <int kKeys>
HW_DEVICE Step advance(State<kKeys>& s, const Token<Rule::kDplr, kKeys>& token, const Place& place) {
  Step step = {};
#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    const auto a = quad_at(token.a[place.key + s.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) step.e[j] = fmaf(s.rows[row + i][j], a[i], step.e[j]);
    }
  }
  sum_keys(place, step.e);

  const auto v = quad_at(token.v[place.value - place.slice_begin]);
#pragma unroll
  for (int row = 0; row < s.kRows; row += kQuad) {
    __syncwarp();  // or the compiler hoists the loads of all rows, and spills
    const int key = place.key + s.key(row);
    const auto decay = quad_at(token.decay[key]);
    const auto k = quad_at(token.k[key]);
    const auto b = quad_at(token.b[key]);
    const auto q = quad_at(token.q[key]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& x = s.rows[row + i][j];
        x = fmaf(b[i], step.e[j], fmaf(k[i], v[j], decay[i].times(x)));
        step.o[j] = fmaf(x, q[i], step.o[j]);
      }
    }
  }
  sum_keys(place, step.o);
  return step;
}

// Writes o if it is present, and fills the tape if not.
template <Rule kRule, int kKeys>
HW_DEVICE void emit(const Step& step, const Token<kRule, kKeys>& token, const Problem& p, const Place& place,
                    std::int64_t batch, std::int64_t time, const View& o, const Tape& tape) {
  if (!place.owns_value()) return;
  if (o) return store_float(o, o.offset(batch, time, place.head, place.own_value()), place.own(step.o));
  const std::int64_t row = Tape::row(p, batch, time, place.head);
  tape.e[row * p.value_dim + place.own_value()] = place.own(step.e);
  if constexpr (kRule != Rule::kDplr) {
    if (place.own_value() == 0) tape.scalars[row] = token.scalars;
  }
}

template <Rule kRule, int kKeys>
__global__ void __launch_bounds__(kScanThreads, forward_occupancy(kRule, kKeys))
    scan_forward(const __grid_constant__ Problem p, const __grid_constant__ Scan scan, const View o,
                 const Tape tape) {
  __shared__ Stage<kRule, kKeys> stage;
  alignas(Stop) __shared__ unsigned char storage[sizeof(Stop)];
  Stop& first_stop = reinterpret_cast<Stop&>(storage);

  const Place place(p, scan);
  const std::int64_t slot = p.pool.read.of(place.sequence);
  const Span span = p.sequences.span(place.sequence);
  State<kKeys> s;
  with_storage(scan.from.view, [&]<typename E>() { s.template load<E>(p.key_dim, place, scan.from, slot); });
  // By the warp that is the last to get a token, so that no load of a decoding step waits for this one.
  if (threadIdx.x == kScanThreads - 1) first_stop = p.pool.next_stop(place.sequence, span.length, {});

  int stops_left = p.pool.stops();
  std::int64_t position = 0;  // of the stage
  int count = stage.fill(p, p.v, place, span, position);
  Stop stop = first_stop;
  for (int t = 0;;) {
    const int end = static_cast<int>(min(stop.position - position, std::int64_t{count}));
#pragma unroll 1
    for (; t < end && place.has_columns; ++t) {
      const Token<kRule, kKeys>& token = stage.tokens[t];
      emit(advance(s, token, place), token, p, place, span.batch, span.begin + position + t, o, tape);
    }
    if (position + end == stop.position) {
      const StateView& to = p.pool.is_checkpoint(stop) ? scan.checkpoints : scan.to;
      with_storage(to.view, [&]<typename E>() { s.template store<E>(p.key_dim, place, to, stop.slot); });
      if (--stops_left == 0) return;
      stop = p.pool.next_stop(place.sequence, span.length, stop);
    } else {
      position += count;
      t = 0;
      if (!o) s.template checkpoint<chunk_size(kRule)>(p, place, span, position, tape.states);
      __syncthreads();  // every warp is done with the last stage
      count = stage.fill(p, p.v, place, span, position);
    }
  }
}

void run(const Problem& problem, const Forward& results, const Tape& tape, cudaStream_t stream) {
  const auto pick = [](auto rule, auto keys) { return &scan_forward<rule(), keys()>; };
  launch_scan("the recurrence", problem,
              Scan::plan(problem, problem.initial_state, results.final_state, results.checkpoints), stream,
              pick, results.o, tape);
}

}  // namespace

void forward(const Problem& problem, const Forward& results, const Execution& execution) {
  if (is_one_step(problem)) return step(problem, results, stream_of(execution));
  run(problem, results, {}, stream_of(execution));
}

void record(const Problem& problem, const Tape& tape, cudaStream_t stream) { run(problem, {}, tape, stream); }

}  // namespace headwater::delta::cuda::recurrent
