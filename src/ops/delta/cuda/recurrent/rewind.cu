// The recurrence of the state's gradient, from the last token to the first:
//
//   G = dS + q do^T       du = G^T k       dv = beta du       dS = diag(exp g) (G - k dv^T)
//
// It needs neither the state nor v. The work is shared out as in the forward scan.
#include <cstdint>

#include "ops/delta/cuda/recurrent/state.cuh"
#include "ops/delta/cuda/recurrent/token.cuh"

namespace headwater::delta::cuda::recurrent {
namespace {

template <int kKeys>
HW_DEVICE void retreat(State<kKeys>& ds, const Token<kKeys>& token, const Place& place, float (&du)[kQuad]) {
  const auto d_o = quad_at(token.v[place.value - place.slice_begin]);
#pragma unroll
  for (int row = 0; row < ds.kRows; row += kQuad) {
    const auto k = quad_at(token.k[place.key + ds.key(row)]);
    const auto q = quad_at(token.q[place.key + ds.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& g = ds.rows[row + i][j];
        g = fmaf(q[i], d_o[j], g);
        du[j] = fmaf(g, k[i], du[j]);
      }
    }
  }
  sum_keys(place, du);

#pragma unroll
  for (int row = 0; row < ds.kRows; row += kQuad) {
    const auto decay = quad_at(token.decay[place.key + ds.key(row)]);
    const auto k = quad_at(token.k[place.key + ds.key(row)]);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float& g = ds.rows[row + i][j];
        g = decay[i].times(fmaf(-k[i], token.scalars.beta * du[j], g));
      }
    }
  }
}

template <int kKeys>
__global__ void __launch_bounds__(kScanThreads, scan_occupancy(kKeys))
    scan_backward(const Problem p, const Scan scan, const View d_o, const View dv, const Tape tape) {
  __shared__ Token<kKeys> tokens[kStage];
  const Place place(p, scan);
  State<kKeys> ds;
  ds.load(p, place, scan.from);

  const Span span = p.sequences.span(place.sequence);
  const std::int64_t last_stage = (ceil_div<std::int64_t>(span.length, kStage) - 1) * kStage;
  for (std::int64_t position = last_stage; position >= 0; position -= kStage) {
    const int count = stage_tokens(tokens, p, d_o, place, span, position);
    if (!place.has_columns) continue;
    if (position != last_stage) ds.checkpoint(p, place, span, position + kStage, tape.d_states);

#pragma unroll 1
    for (int t = count - 1; t >= 0; --t) {
      float du[kQuad] = {};
      retreat(ds, tokens[t], place, du);
      if (!place.owns_value()) continue;
      const std::int64_t token = span.begin + position + t;
      tape.du[Tape::row(p, span.batch, token, place.head) * p.value_dim + place.own_value()] = place.own(du);
      store_float(dv, dv.offset(span.batch, token, place.head, place.own_value()),
                  tokens[t].scalars.beta * place.own(du));
    }
  }
  ds.store(p, place, scan.to);
}

}  // namespace

void rewind(const Problem& problem, const Backward& gradients, const Tape& tape, cudaStream_t stream) {
  const auto pick = [](auto keys) { return &scan_backward<keys()>; };
  launch_scan("the reversed recurrence", problem,
              Scan::plan(problem, gradients.d_final_state, gradients.d_initial_state), stream, pick,
              gradients.d_o, gradients.dv, tape);
}

}  // namespace headwater::delta::cuda::recurrent
