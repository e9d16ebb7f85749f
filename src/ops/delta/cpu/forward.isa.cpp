// The forward scan of one head: chunk by chunk (chunk.h), or token by token where there are too few for a
// chunk:
//
//   Z = diag(exp g) S      u = beta (v - Z^T k)      S' = Z + k u^T      o = scale S'^T q
#include "cpu/copy.h"
#include "cpu/math.h"
#include "ops/delta/cpu/chunk.h"
#include "ops/delta/cpu/kernels.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Up to here, single steps are cheaper than one chunk that is mostly padding.
constexpr int kMaxSteps = 4;

// One token, for kVectors vectors of value channels. That strip of the state stays in cache between its
// passes.
template <int kVectors>
void step_strip(const Head& head, const ForwardScratch& scratch, int token, int col) {
  const Chunk& chunk = scratch.chunk;
  const Matrix state = scratch.state.from(0, col);
  const int keys = head.problem.key_dim;
  const auto decayed = [state, gamma = chunk.gamma](int row, int offset) {
    const Vec old = load(state[row] + offset);
    return fma(gamma(0, row), old, gamma(1, row) * old);
  };
  const float* q = chunk.q[token];
  const float* k = chunk.k[token];

  Vec u[kVectors] = {};
  for (int row = 0; row < keys; ++row) {
    HW_UNROLL
    for (int j = 0; j < kVectors; ++j) u[j] = fma(k[row], decayed(row, j * kLanes), u[j]);
  }
  HW_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const int at = col + j * kLanes;
    u[j] = load_beta(chunk, head.problem.beta_per_channel, token, at) * (load(chunk.v[token] + at) - u[j]);
  }

  Vec o[kVectors] = {};
  for (int row = 0; row < keys; ++row) {
    HW_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec updated = fma(k[row], u[j], decayed(row, j * kLanes));
      store(state[row] + j * kLanes, updated);
      o[j] = fma(q[row], updated, o[j]);
    }
  }
  HW_UNROLL
  for (int j = 0; j < kVectors; ++j)
    store(scratch.reads[token] + (col + j * kLanes), head.problem.scale * o[j]);
}

void take_steps(const Head& head, const Span& span, const ForwardScratch& scratch) {
  const Chunk& chunk = scratch.chunk;
  head.read_tokens(span, chunk);
  for (int token = 0; token < span.length; ++token) {
    for (int col = 0; col < head.keys; col += kLanes) {
      const SplitExp decay = split_exp(load(chunk.decay[token] + col));
      store(chunk.gamma[0] + col, decay.whole);
      store(chunk.gamma[1] + col, decay.rest);
    }
    int col = 0;
    for (; col + 4 * kLanes <= head.values; col += 4 * kLanes) step_strip<4>(head, scratch, token, col);
    for (; col < head.values; col += kLanes) step_strip<1>(head, scratch, token, col);
  }
}

void take_chunk(const Head& head, const Span& span, const ForwardScratch& scratch, bool with_output) {
  const Chunk& chunk = scratch.chunk;
  prepare(head, span, chunk);
  (with_output ? solve_with_output : solve)(head, chunk, scratch.state, scratch.reads);
  advance(head, chunk, scratch.state, scratch.state, chunk.writers, chunk.u, static_cast<int>(span.length));
}

}  // namespace

void forward_head(const Problem& problem, const Forward& results, std::int64_t sequence, int head_index,
                  const ForwardScratch& scratch) {
  const Head head(problem, sequence, head_index);
  const Checkpoints checkpoints{static_cast<float*>(results.saved)};
  head.read_state(problem.initial_state, scratch.state);

  for (std::int64_t index = 0; index * kChunk < head.tokens.length; ++index) {
    if (checkpoints.data != nullptr && index % kSegmentChunks == 0) {
      const Matrix saved = checkpoints.at(problem, sequence, head_index, index / kSegmentChunks);
      copy(scratch.state, saved, problem.key_dim, head.values);
    }
    const Span span = part(head.tokens, index, kChunk);
    if (span.length <= kMaxSteps) {
      take_steps(head, span, scratch);
    } else {
      take_chunk(head, span, scratch, static_cast<bool>(results.o));
    }
    if (results.o) write(scratch.reads, head.value_rows(results.o, span));
  }
  head.write_state(scratch.state, results.final_state);
}

}  // namespace headwater::delta::cpu::HW_ISA
