// The backward scan of one head. Each segment is replayed from its saved state, and then its chunks are
// undone from last to first. In the symbols of chunk.h, with the scale folded into dO, and Y the gradient of
// U:
//
//   Y = Kw dS' + M^T dO - L^T dV      dV = beta Y      dbeta = rowsum(Y * R)
//
//   [dQh; dKh] = [dO; -dV] S^T        dKw    = U dS'^T
//   [dM;  dL ] = [dO; -dV] U^T        dgamma = rowsum(S * dS')
//
//   dS = gamma dS' + [Qh; Kh]^T [dO; -dV]
//
// What is left is elementwise in the key channels: see undo_decays().
#include "cpu/copy.h"
#include "cpu/gemm.h"
#include "ops/delta/cpu/chunk.h"
#include "ops/delta/cpu/kernels.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Back substitution for Y, from the Kw dS' that `dv` holds. Leaves dV there, and [dO; -dV] in `d_reads`.
void substitute_back(const Head& head, const Chunk chunk, Matrix d_reads, Matrix dv, float* d_beta) {
  const float scale = head.problem.scale;
  Vec d_beta_lanes[kChunk] = {};
  for (int col = 0; col < head.values; col += kLanes) {
    Vec y[kChunk];
    HW_UNROLL
    for (int i = 0; i < kChunk; ++i) y[i] = load(dv[i] + col);
    HW_UNROLL
    for (int i = kChunk - 1; i >= 0; --i) {
      const Vec d_o = scale * load(d_reads[i] + col);
      y[i] = fma(chunk.pairs[i][i].qk, d_o, y[i]);
      const Vec d_value = chunk.beta(0, i) * y[i];
      HW_UNROLL
      for (int j = 0; j < i; ++j) {
        y[j] = fma(chunk.pairs[i][j].kk, -d_value, fma(chunk.pairs[i][j].qk, d_o, y[j]));
      }
      d_beta_lanes[i] = fma(y[i], load(chunk.v[i] + col), d_beta_lanes[i]);
      store(d_reads[i] + col, d_o);
      store(d_reads[kChunk + i] + col, -d_value);
      store(dv[i] + col, d_value);
    }
  }
  store_sums<kChunk>(d_beta, d_beta_lanes);
}

// Everything that sums over the value channels. Transposing the token matrices on the way in and out is less
// work than transposing the two states.
void contract_values(const Head& head, const Chunk& chunk, Matrix state, const BackwardScratch& scratch) {
  const int depth = head.problem.value_dim;
  const Matrix u_by_value = scratch.by_value.from(0, 2 * kChunk);
  transpose(scratch.d_reads, scratch.by_value, 2 * kChunk, head.values);
  transpose(chunk.u, u_by_value, kChunk, head.values);
  multiply({2 * kChunk, kChunk, depth}, scratch.d_reads, u_by_value, scratch.d_pairs, head.upcoming);
  multiply({head.keys, kChunk, depth}, scratch.d_state, u_by_value, scratch.by_key.from(0, 2 * kChunk),
           head.upcoming);
  multiply({head.keys, 2 * kChunk, depth}, state, scratch.by_value, scratch.by_key, head.upcoming);
  transpose(scratch.by_key, scratch.d_decayed, head.keys, 3 * kChunk);

  constexpr int kRows = 8;
  for (int first = 0; first < head.keys; first += kRows) {
    Vec dots[kRows] = {};
    for (int col = 0; col < head.values; col += kLanes) {
      HW_UNROLL
      for (int i = 0; i < kRows; ++i) {
        dots[i] = fma(load(state[first + i] + col), load(scratch.d_state[first + i] + col), dots[i]);
      }
    }
    store_sums<kRows>(scratch.d_gamma[0] + first, dots);
  }
}

// dq, dk and dg for one vector of key channels, by running the products of decays in reverse.
//
// dg_i is the sum of exactly those terms that hold a_i as a factor. The usual suffix sum of q dq - k dk
// reaches it by cancellation, and leaves only rounding noise under a steep decay.
void undo_decays(const Chunk& chunk, const BackwardScratch& scratch, int col) {
  const Matrix d_pairs = scratch.d_pairs;
  const Matrix d_decayed = scratch.d_decayed.from(0, col);

  Vec from_start[kChunk];    // a(start, i]
  Vec keys[kChunk][kChunk];  // k_j a(j, i]
  Vec d_keys[kChunk];        // the gradient of keys[i][j], as i comes down
  HW_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const Vec a = load(chunk.decay[i] + col);
    from_start[i] = i == 0 ? a : from_start[i - 1] * a;
    HW_UNROLL
    for (int j = 0; j < i; ++j) keys[i][j] = keys[i - 1][j] * a;
    keys[i][i] = load(chunk.k[i] + col);
    d_keys[i] = load(d_decayed[2 * kChunk + i]);
  }

  Vec through_state = from_start[kChunk - 1] * load(scratch.d_gamma[0] + col);
  HW_UNROLL
  for (int i = kChunk - 1; i >= 0; --i) {
    const Vec a = load(chunk.decay[i] + col);
    const Vec q = load(chunk.q[i] + col);
    const Vec k = keys[i][i];
    Vec dq = from_start[i] * load(d_decayed[i]);
    Vec dk = from_start[i] * load(d_decayed[kChunk + i]);
    through_state += fma(q, dq, k * dk);
    Vec dg = through_state;
    HW_UNROLL
    for (int j = 0; j < i; ++j) {
      const Vec dm = splat(d_pairs(i, j));
      const Vec dl = splat(d_pairs(kChunk + i, j));
      const Vec d_key = fma(dm, q, fma(dl, k, d_keys[j]));
      dq = fma(dm, keys[i][j], dq);
      dk = fma(dl, keys[i][j], dk);
      dg = fma(d_key, keys[i][j], dg);
      d_keys[j] = d_key * a;
    }
    store(scratch.dq[i] + col, fma(d_pairs(i, i), k, dq));
    store(scratch.dk[i] + col, fma(d_pairs(i, i), q, dk + d_keys[i]));
    store(scratch.dg[i] + col, dg);
  }
}

// Takes d_state from the end of the chunk to its start, and writes the gradients of its tokens.
void undo_chunk(const Head& head, const Span& span, const Chunk& chunk, Matrix state,
                const BackwardScratch& scratch, const Backward& gradients, HeadSums sums) {
  const int length = static_cast<int>(span.length);
  read(head.value_rows(gradients.d_o, span), scratch.d_reads);
  clear(scratch.d_reads.from(length), kChunk - length, head.values);

  float d_beta[kChunk];
  multiply({kChunk, head.values, head.problem.key_dim}, chunk.writers, scratch.d_state, scratch.dv,
           head.upcoming);
  substitute_back(head, chunk, scratch.d_reads, scratch.dv, d_beta);
  contract_values(head, chunk, state, scratch);
  advance(head, chunk, scratch.d_state, scratch.d_state, chunk.readers, scratch.d_reads, 2 * kChunk);
  for (int col = 0; col < head.keys; col += kLanes) undo_decays(chunk, scratch, col);
  head.write_gradients(span, chunk, scratch, {d_beta, 0}, gradients, sums);
}

// Fills scratch.chunks and scratch.states for the `count` chunks of a segment.
void replay(const Head& head, const Span& segment, int count, Matrix checkpoint, const View& d_o,
            const BackwardScratch& scratch) {
  const int keys = head.problem.key_dim;
  copy(checkpoint, scratch.states[0], keys, head.values);
  clear(scratch.states[0].from(keys), head.keys - keys, head.values);
  for (int i = 0; i < count; ++i) {
    const Chunk& chunk = scratch.chunks[i];
    prepare(head, part(segment, i, kChunk), chunk);
    head.upcoming.reset();
    if (i + 1 < count) {
      head.prefetch_tokens(part(segment, i + 1, kChunk));
    } else {
      head.upcoming.add(head.value_rows(d_o, part(segment, i, kChunk)));
    }
    solve(head, chunk, scratch.states[i], scratch.d_reads);
    if (i + 1 < count)
      advance(head, chunk, scratch.states[i], scratch.states[i + 1], chunk.writers, chunk.u, kChunk);
  }
}

}  // namespace

void backward_head(const Problem& problem, const Backward& gradients, std::int64_t sequence, int head_index,
                   const BackwardScratch& scratch, HeadSums sums) {
  const Head head(problem, sequence, head_index);
  const Checkpoints checkpoints{static_cast<float*>(const_cast<void*>(gradients.saved))};
  head.read_state(gradients.d_final_state, scratch.d_state);

  for (auto index = ceil_div<std::int64_t>(head.tokens.length, kSegment) - 1; index >= 0; --index) {
    const Span segment = part(head.tokens, index, kSegment);
    const int count = ceil_div(static_cast<int>(segment.length), kChunk);
    replay(head, segment, count, checkpoints.at(problem, sequence, head_index, index), gradients.d_o,
           scratch);
    for (int i = count - 1; i >= 0; --i) {
      const Span span = part(segment, i, kChunk);
      head.upcoming.reset();
      head.prefetch_gradients(span, gradients);
      if (i > 0) {
        head.upcoming.add(head.value_rows(gradients.d_o, part(segment, i - 1, kChunk)));
      } else if (index > 0) {
        head.prefetch_tokens(part(head.tokens, (index - 1) * kSegmentChunks, kChunk));
      }
      undo_chunk(head, span, scratch.chunks[i], scratch.states[i], scratch, gradients, sums);
    }
  }
  head.write_state(scratch.d_state, gradients.d_initial_state);
}

void sum_group(const Problem& problem, const View& from, const View& to, const Span& tokens, int key_head) {
  const int group = problem.value_heads / problem.key_heads;
  for (std::int64_t i = 0; i < tokens.length; ++i) {
    const Span token = part(tokens, i, 1);
    const Matrix heads{from.at<float>(token.batch, token.begin, key_head * group), from.stride[2]};
    float total[kMaxHeadDim];
    for (int col = 0; col < problem.key_dim; col += kLanes) {
      Vec part_total{};
      for (int member = 0; member < group; ++member) part_total += load(heads[member] + col);
      store(total + col, part_total);
    }
    write({total, 0}, token_rows(to, token, key_head, problem.key_dim));
  }
}

}  // namespace headwater::delta::cpu::HW_ISA
