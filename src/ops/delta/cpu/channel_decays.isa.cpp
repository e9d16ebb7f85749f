// A decay for each key channel. The tokens take turns, and at turn i the keys have decayed through token i.
// That is what q_i sees, and also KDA's a_i; but DPLR's a lags, so it is a_{i+1} that sees it.
#include "cpu/copy.h"
#include "cpu/math.h"
#include "ops/delta/cpu/decays.h"

namespace headwater::delta::cpu::HW_ISA {
namespace {

// Turns g into e, and finds Qh, Ah and gamma.
template <int kLag>
void decay_from_start(const Chunk chunk, int keys) {
  for (int col = 0; col < keys; col += kLanes) {
    Vec log_total{};
    Vec total = splat(1.0F);
    for (int i = 0; i < kChunk; ++i) {
      const Vec g = load(chunk.decay[i] + col);
      const Vec e = exp(g);
      const Vec before = total;
      log_total += g;
      total *= e;
      store(chunk.decay[i] + col, e);
      store(chunk.readers[i] + col, total * load(chunk.keys.q[i] + col));
      store(chunk.readers[kChunk + i] + col, (kLag == 1 ? before : total) * load(chunk.keys.a[i] + col));
    }
    // Rounding in gamma compounds from chunk to chunk, so it does not come from the running product.
    const SplitExp gamma = split_exp(log_total);
    store(chunk.gamma[0] + col, gamma.whole);
    store(chunk.gamma[1] + col, gamma.rest);
  }
}

// Finds kChunk columns of M and L and as many rows of W, from `offset` on. At turn i, row j of `writers`
// holds w_j e(j, i].
void pair_tokens(const Chunk chunk, int keys, int lag, int offset) {
  const Matrix writers = chunk.writers.from(offset);
  const Matrix pairs = chunk.pairs.from(0, offset);
  clear(writers, kChunk, keys);
  for (int i = 0; i < kChunk; ++i) {
    // At DPLR's last turn no probe is left. The first stands in, and fills a row of L that is never read.
    const int probe = (i + lag) % kChunk;
    copy(chunk.keys.b.from(offset + i), writers.from(i), 1, keys);
    multiply_keys(chunk.keys.q[i], chunk.keys.a[probe], writers, i + 1, keys, pairs[i], pairs[kChunk + probe],
                  i + 1 < kChunk ? chunk.decay[i + 1] : nullptr);
  }
}

// Runs the turns in reverse, for one vector of key channels.
template <Rule kRule>
void undo_turns(const Chunk& chunk, const BackwardScratch& scratch, int col) {
  constexpr int kLag = kRule == Rule::kDplr ? 1 : 0;
  constexpr int kWrites = written_rows(kRule) / kChunk;
  const Matrix d_pairs = scratch.d_pairs;
  const Matrix d_decayed = scratch.d_decayed.from(0, col);

  Vec from_start[kChunk];             // e(start, i]
  Vec keys[kWrites][kChunk][kChunk];  // w_j e(j, i]
  Vec d_keys[kWrites][kChunk];        // the gradient of keys[..][i][j], as i comes down
  HW_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const Vec e = load(chunk.decay[i] + col);
    from_start[i] = i == 0 ? e : from_start[i - 1] * e;
    HW_UNROLL
    for (int w = 0; w < kWrites; ++w) {
      HW_UNROLL
      for (int j = 0; j < i; ++j) keys[w][i][j] = keys[w][i - 1][j] * e;
      keys[w][i][i] = load(chunk.keys.b[w * kChunk + i] + col);
      d_keys[w][i] = load(d_decayed[(2 + w) * kChunk + i]);
    }
  }

  Vec through_state = from_start[kChunk - 1] * load(scratch.d_gamma[0] + col);
  HW_UNROLL
  for (int i = kChunk - 1; i >= 0; --i) {
    const int probe = i + kLag;
    const bool probed = probe < kChunk;
    const Vec e = load(chunk.decay[i] + col);
    const Vec q = load(chunk.keys.q[i] + col);
    const Vec a = probed ? load(chunk.keys.a[probe] + col) : Vec{};
    Vec dq = from_start[i] * load(d_decayed[i]);
    Vec da = probed ? from_start[i] * load(d_decayed[kChunk + probe]) : Vec{};
    through_state += fma(q, dq, a * da);
    Vec dg = through_state;
    HW_UNROLL
    for (int w = 0; w < kWrites; ++w) {
      HW_UNROLL
      for (int j = 0; j <= i; ++j) {
        const Vec key = keys[w][i][j];
        Vec d_key = d_keys[w][j];
        if (probed && j < probe) {
          const Vec dl = splat(d_pairs(kChunk + probe, w * kChunk + j));
          d_key = fma(dl, a, d_key);
          da = fma(dl, key, da);
        }
        const Vec dm = splat(d_pairs(i, w * kChunk + j));
        d_key = fma(dm, q, d_key);
        dq = fma(dm, key, dq);
        if (j < i) {
          dg = fma(d_key, key, dg);
          d_keys[w][j] = d_key * e;
        } else {  // a key that has just been written has met no decay
          store(scratch.d_keys.b[w * kChunk + i] + col, kRule == Rule::kDplr ? d_key : d_key + da);
        }
      }
    }
    store(scratch.d_keys.q[i] + col, dq);
    store(scratch.dg[i] + col, dg);
    if (kRule == Rule::kDplr && probed) store(scratch.d_keys.a[probe] + col, da);
  }
  if constexpr (kRule == Rule::kDplr) store(scratch.d_keys.a[0] + col, load(d_decayed[kChunk]));
}

}  // namespace

void apply_channel_decays(const Head& head, const Chunk& chunk) {
  const int lag = head.problem.rule == Rule::kDplr ? 1 : 0;
  (lag == 1 ? decay_from_start<1> : decay_from_start<0>)(chunk, head.keys);
  for (int offset = 0; offset < written_rows(head.problem.rule); offset += kChunk) {
    pair_tokens(chunk, head.keys, lag, offset);
  }
}

void undo_channel_decays(const Head& head, const Chunk& chunk, const BackwardScratch& scratch) {
  const auto undo = head.problem.rule == Rule::kDplr ? undo_turns<Rule::kDplr> : undo_turns<Rule::kKda>;
  for (int col = 0; col < head.keys; col += kLanes) undo(chunk, scratch, col);
}

}  // namespace headwater::delta::cpu::HW_ISA
