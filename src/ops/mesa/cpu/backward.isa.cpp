// The backward scan: the gradients of the exact solution, from the saved x and one more solve. In the symbols
// of chunk.h, with dA' and dC' the gradients of the states that leave the chunk, and w_j = e(j, end]:
//
//   (A_i + diag(lamb)) y_i = C_i do_i        dq_i = scale * y_i        dlamb = -sum_i x_i * y_i
//   J_ji = e(j, i] k_j . x_i                 F_ji = e(j, i] (v_j . do_i - k_j . y_i)
//
//   dv_j    = beta_j (sum_i J_ji do_i + w_j dC'^T k_j)
//   dk_j    = beta_j (sum_i (F_ji x_i - J_ji y_i) + w_j (dC' v_j + 2 dA' k_j))
//   dbeta_j = sum_i (k_j . x_i) F_ji + w_j k_j . (dC' v_j + dA' k_j)
//
//   dC = e(start, end] dC' + sum_i e(start, i] x_i do_i^T
//   dA = e(start, end] dA' - sum_i e(start, i] (x_i y_i^T + y_i x_i^T) / 2
#include "cpu/copy.h"
#include "cpu/l2norm.h"
#include "ops/mesa/cpu/chunk.h"
#include "ops/mesa/cpu/kernels.h"

namespace headwater::mesa::cpu::HW_ISA {
namespace {

// The loss as a sum over paths, each from a writer or the entering states, to a reader or the leaving ones.
// A writer's terms lack its beta.
struct Paths {
  Pairs token_to_token;
  float token_to_end[kChunk];
  float start_to_token[kChunk];
  float start_to_end;
};

double inner_product(Matrix a, Matrix b, int rows, int cols) {
  double total = 0.0;
  for (int row = 0; row < rows; ++row) total += dot(a[row], b[row], cols);
  return total;
}

class ChunkGradients {
 public:
  ChunkGradients(const Chunk& chunk, const StatePair& entering, const BackwardScratch& scratch)
      : chunk_(chunk), head_(chunk.head), tokens_(chunk.tokens), entering_(entering), s_(scratch) {}

  // Writes the chunk's gradients, and takes scratch.d_states back to its start.
  void run(Matrix saved_x, const Backward& gradients, const TaskSums& sums) {
    solve_adjoint(saved_x, gradients.d_o);
    score_pairs();
    trace_entering_states();
    trace_leaving_states();
    write_dk(gradients.dk);
    write_dv(gradients.dv);
    write_scalars(gradients, sums.gate);
    add_dlamb(sums.lamb);
    undo_states();
    write_dq(gradients.dq);
  }

 private:
  Matrix y_t() const { return s_.forward.solver.x; }

  void solve_adjoint(Matrix saved_x, const View& d_o) const {
    copy(saved_x, s_.x, tokens_.count, head_.keys);
    clear(s_.x.from(tokens_.count), kChunk - tokens_.count, head_.keys);
    transpose(s_.x, s_.x_t, kChunk, head_.keys);
    read_padded(head_.value_rows(d_o, tokens_.span), s_.d_o);
    transpose(s_.d_o, s_.d_o_t, kChunk, head_.values);

    chunk_.read_back(entering_.key_value, s_.d_o_t, s_.forward.solver.r);
    chunk_.solve(entering_.key_key, s_.forward.solver, Goal::kError);
    transpose(y_t(), s_.y, head_.keys, kChunk);
  }

  void score_pairs() {
    multiply({kChunk, kChunk, head_.values}, tokens_.v, s_.d_o_t, f_.matrix(), head_.upcoming);
    gemm({kChunk, kChunk, head_.keys}, tokens_.k, y_t(), head_.upcoming, [this](int j, int i, Vec score) {
      store(f_[j] + i, load(chunk_.between[j] + i) * (load(f_[j] + i) - score));
    });
    gemm({kChunk, kChunk, head_.keys}, tokens_.k, s_.x_t, head_.upcoming, [this](int j, int i, Vec score) {
      store(j_[j] + i, load(chunk_.between[j] + i) * score);
      store(paths_.token_to_token[j] + i, load(f_[j] + i) * score);
    });
  }

  // e(start, i] x_i . (C do_i - A y_i), and e(start, end] (<A, dA'> + <C, dC'>).
  void trace_entering_states() {
    const int keys = head_.keys;
    float* sums = paths_.start_to_token;
    multiply({keys, kChunk, head_.values}, entering_.key_value, s_.d_o_t, s_.by_state_t, head_.upcoming);
    gemm({keys, kChunk, keys}, entering_.key_key, y_t(), head_.upcoming, [&](int row, int i, Vec a_y) {
      store(sums + i, fma(load(s_.x_t[row] + i), load(s_.by_state_t[row] + i) - a_y, load(sums + i)));
    });
    for (int i = 0; i < kChunk; ++i) sums[i] *= chunk_.from_start[i];

    const double through = inner_product(entering_.key_key, s_.d_states.key_key, keys, keys) +
                           inner_product(entering_.key_value, s_.d_states.key_value, keys, head_.values);
    paths_.start_to_end = chunk_.from_start[kChunk - 1] * static_cast<float>(through);
  }

  // w_j k_j . (dC' v_j + dA' k_j), whose two products write_dk() takes from scratch.
  void trace_leaving_states() {
    const int keys = head_.keys;
    multiply({kChunk, keys, keys}, tokens_.k, s_.d_states.key_key, s_.by_keys, head_.upcoming);
    transpose(tokens_.v, s_.v_t, kChunk, head_.values);
    multiply({keys, kChunk, head_.values}, s_.d_states.key_value, s_.v_t, s_.by_state_t, head_.upcoming);
    transpose(s_.by_state_t, s_.by_values, keys, kChunk);
    for (int j = 0; j < kChunk; ++j) {
      paths_.token_to_end[j] = chunk_.to_end[j] * (dot(tokens_.k[j], s_.by_values[j], keys) +
                                                   dot(tokens_.k[j], s_.by_keys[j], keys));
    }
  }

  void write_dk(const View& to) {
    const GemmShape shape{kChunk, head_.keys, kChunk};
    multiply(shape, j_.matrix(), s_.y, s_.dk, head_.upcoming);
    gemm(shape, f_.matrix(), s_.x, head_.upcoming, [this](int j, int col, Vec f_x) {
      const Vec later = fma(2.0F, load(s_.by_keys[j] + col), load(s_.by_values[j] + col));
      store(s_.dk[j] + col, tokens_.beta[j] * fma(chunk_.to_end[j], later, f_x - load(s_.dk[j] + col)));
    });
    if (head_.problem.qk_l2norm)
      normalise_backward(tokens_.k, s_.dk, tokens_.count, head_.keys, tokens_.k_factors);
    write(s_.dk, head_.key_rows(to, tokens_.span));
  }

  void write_dv(const View& to) {
    multiply({kChunk, head_.values, head_.keys}, tokens_.k, s_.d_states.key_value, s_.dv, head_.upcoming);
    gemm({kChunk, head_.values, kChunk}, j_.matrix(), s_.d_o, head_.upcoming,
         [this](int j, int col, Vec j_do) {
           store(s_.dv[j] + col, tokens_.beta[j] * fma(chunk_.to_end[j], load(s_.dv[j] + col), j_do));
         });
    write(s_.dv, head_.value_rows(to, tokens_.span));
  }

  // dg_t sums just the paths that cross token t's decay. A suffix sum would get there by cancellation, and
  // leave noise under a steep decay.
  void write_scalars(const Backward& gradients, HeadSums sums) {
    float dg[kChunk];
    // As t comes down, these are the paths that reach t or past it: from the start, and from token j.
    float from_start = paths_.start_to_end;
    float* from_token = paths_.token_to_end;
    for (int t = kChunk - 1; t >= 0; --t) {
      from_start += paths_.start_to_token[t];
      for (int j = 0; j <= t; ++j) from_token[j] += paths_.token_to_token[j][t];
      dg[t] = from_start;
      for (int j = 0; j < t; ++j) dg[t] += tokens_.beta[j] * from_token[j];
    }
    head_.write_dg(tokens_.span, dg, gradients.dg, sums);
    head_.write_dbeta(tokens_.span, from_token, gradients.dbeta);
  }

  void add_dlamb(double* sums) const {
    float dots[kMaxHeadDim] = {};
    row_dots(s_.x_t, y_t(), head_.keys, kChunk, dots);
    for (int row = 0; row < head_.problem.key_dim; ++row) sums[row] -= dots[row];
  }

  void undo_states() const {
    const int keys = head_.keys;
    const StatePair& d = s_.d_states;
    const Matrix weighted = s_.forward.weighted;
    scale_rows(s_.x, chunk_.from_start, weighted, keys);
    chunk_.accumulate({keys, head_.values, kChunk}, weighted, s_.d_o, d.key_value, d.key_value,
                      s_.d_lost.key_value);

    // [Y; X]^T [X; Y] has both terms of dA.
    float halves[kChunk];
    for (int i = 0; i < kChunk; ++i) halves[i] = -0.5F * chunk_.from_start[i];
    scale_rows(s_.y, halves, weighted, keys);
    scale_rows(s_.x, halves, weighted.from(kChunk), keys);
    chunk_.accumulate({keys, keys, 2 * kChunk}, weighted, s_.x, d.key_key, d.key_key, s_.d_lost.key_key);
  }

  // Overwrites y.
  void write_dq(const View& to) const {
    scale(s_.y, head_.problem.scale, s_.y, tokens_.count, head_.keys);
    if (head_.problem.qk_l2norm) {
      float factors[kChunk];
      head_.read_queries(tokens_.span, s_.forward.q, factors);
      normalise_backward(s_.forward.q, s_.y, tokens_.count, head_.keys, factors);
    }
    write(s_.y, head_.key_rows(to, tokens_.span));
  }

  const Chunk& chunk_;
  const Head& head_;
  const Tokens& tokens_;
  const StatePair& entering_;
  const BackwardScratch& s_;
  Pairs j_, f_;
  Paths paths_ = {};
};

// Finds the states that enter each chunk of a segment.
void replay(const Head& head, const Span& segment, const StatePair& first, const BackwardScratch& scratch) {
  head.copy_states(first, scratch.entering[0]);
  head.clear_states(scratch.forward.lost);
  for (int index = 0; (index + 1) * kChunk < segment.length; ++index) {
    const Chunk chunk(head, part(segment, index, kChunk), scratch.forward);
    head.prefetch(part(segment, index + 1, kChunk));
    chunk.advance(scratch.entering[index], scratch.entering[index + 1], scratch.forward);
  }
}

}  // namespace

void backward_head(const Problem& problem, const Backward& gradients, const Task& task,
                   const BackwardScratch& scratch, const TaskSums& sums) {
  const Head head(problem, task);
  head.read_states(gradients.d_final, scratch.d_states);
  head.symmetrise(scratch.d_states.key_key, scratch.d_lost.key_key);
  head.clear_states(scratch.d_lost);

  const Saved all_saved{static_cast<float*>(const_cast<void*>(gradients.saved))};
  for (std::int64_t number = ceil_div<std::int64_t>(head.sequence.length, kSegment) - 1; number >= 0;
       --number) {
    const Span segment = part(head.sequence, number, kSegment);
    const SavedSegment saved = all_saved.at(problem, task, number);
    replay(head, segment, saved.entering, scratch);
    for (int index = ceil_div(static_cast<int>(segment.length), kChunk) - 1; index >= 0; --index) {
      const Chunk chunk(head, part(segment, index, kChunk), scratch.forward);
      ChunkGradients(chunk, scratch.entering[index], scratch)
          .run(saved.x.from(index * kChunk), gradients, sums);
    }
  }

  head.symmetrise(scratch.d_states.key_key, scratch.d_lost.key_key);
  head.write_states(scratch.d_states, gradients.d_initial);
}

}  // namespace headwater::mesa::cpu::HW_ISA
