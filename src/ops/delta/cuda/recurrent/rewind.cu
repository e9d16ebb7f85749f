// The recurrence of the state's gradient, from the last token to the first:
//
//   both   G = dS + q do^T    dv = G^T k, times beta if there is one
//   KDA    du = G^T k         dS = diag(exp g) (G - k dv^T)
//   DPLR   du = G^T b         dS = diag(exp g) G + a du^T
//
// It needs neither the state nor v. The work is shared out as in the forward scan.
#include <cstdint>

#include "ops/delta/cuda/recurrent/state.cuh"
#include "ops/delta/cuda/recurrent/token.cuh"

namespace headwater::delta::cuda::recurrent {
namespace {

struct Step {
  float du[kQuad] = {};
  float dv[kQuad] = {};
};

// From dS to G, with this thread's share of the sums over keys.
template <Rule kRule, int kKeys>
HW_DEVICE Step add_and_read(State<kKeys>& ds, const Token<kRule, kKeys>& token, const Place& place) {
  const auto d_o = quad_at(token.v[place.value - place.slice_begin]);
  Step step;
#pragma unroll
  for (int row = 0; row < ds.kRows; row += kQuad) {
    const int key = place.key + ds.key(row);
    const auto b = quad_at(token.writer()[key]);
    const auto q = quad_at(token.q[key]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& g = ds.rows[row + i][j];
        g = fmaf(q[i], d_o[j], g);
        step.du[j] = fmaf(g, b[i], step.du[j]);
        if constexpr (kRule == Rule::kDplr) step.dv[j] = fmaf(g, quad_at(token.k[key])[i], step.dv[j]);
      }
    }
  }
  return step;
}

template <Rule kRule, int kKeys>
HW_DEVICE Step retreat(State<kKeys>& ds, const Token<kRule, kKeys>& token, const Place& place) {
  Step step = add_and_read(ds, token, place);
  sum_keys(place, step.du);
  if constexpr (kRule == Rule::kDplr) {
    sum_keys(place, step.dv);
  } else {
#pragma unroll
    for (int j = 0; j < kQuad; ++j) step.dv[j] = token.scalars.beta * step.du[j];
  }

#pragma unroll
  for (int row = 0; row < ds.kRows; row += kQuad) {
    const int key = place.key + ds.key(row);
    const auto decay = quad_at(token.decay[key]);
    const auto reader = quad_at(token.reader()[key]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& g = ds.rows[row + i][j];
        g = kRule == Rule::kDplr ? fmaf(reader[i], step.du[j], decay[i].times(g))
                                 : decay[i].times(fmaf(-reader[i], step.dv[j], g));
      }
    }
  }
  return step;
}

template <Rule kRule, int kKeys>
__global__ void __launch_bounds__(kScanThreads, scan_occupancy(kKeys))
    scan_backward(const Problem p, const Scan scan, const View d_o, const View dv, const Tape tape) {
  __shared__ Stage<kRule, kKeys> stage;
  constexpr int kStage = Stage<kRule, kKeys>::kTokens;
  const Place place(p, scan);
  State<kKeys> ds;
  ds.template load<float>(p.key_dim, place, scan.from, place.sequence);

  const Span span = p.sequences.span(place.sequence);
  const std::int64_t last_stage = (ceil_div<std::int64_t>(span.length, kStage) - 1) * kStage;
  for (std::int64_t position = last_stage; position >= 0; position -= kStage) {
    __syncthreads();  // every warp is done with the last stage
    const int count = stage.fill(p, d_o, place, span, position);
    if (!place.has_columns) continue;
    if (position != last_stage) {
      ds.template checkpoint<chunk_size(kRule)>(p, place, span, position + kStage, tape.d_states);
    }

#pragma unroll 1
    for (int t = count - 1; t >= 0; --t) {
      const Step step = retreat(ds, stage.tokens[t], place);
      if (!place.owns_value()) continue;
      const std::int64_t token = span.begin + position + t;
      const std::int64_t row = Tape::row(p, span.batch, token, place.head);
      tape.du[row * p.value_dim + place.own_value()] = place.own(step.du);
      store_float(dv, dv.offset(span.batch, token, place.head, place.own_value()), place.own(step.dv));
    }
  }
  ds.template store<float>(p.key_dim, place, scan.to, place.sequence);
}

}  // namespace

void rewind(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream) {
  const auto pick = [](auto rule, auto keys) { return &scan_backward<rule(), keys()>; };
  launch_scan("the reversed recurrence", problem,
              Scan::plan(problem, gradients.d_final_state, gradients.d_initial_state), stream, pick,
              gradients.d_o, gradients.dv, tape);
}

}  // namespace headwater::delta::cuda::recurrent
