// The gated delta rule's gradients on Hopper, where they can run at the speed of memory.
//
// With channels for rows, the readers' scales rq and -r, b = beta r, and the decay D between two tokens:
//
//   Pq[i, j] = rq[i] D[i, j] (dO[i] . e[j]) for j <= i
//   Pa[i, j] = -r[i] D[i, j] (dV[i] . e[j]) for j < i
//
//   dq = rq 2^G (S dO^T)                              + K^T (Pq b)^T
//   dk = -r 2^G (S dV^T) + b 2^(G[last] - G) (dS' E^T) + K^T (Pa b)^T + K^T (Pa b) + Q^T (Pq b)
//
// A pair's share of dg and dbeta is Pq[i, j] (q[i] . k[j]) + Pa[i, j] (k[i] . k[j]). It is added at i and
// taken away at j as the same fp32 number.
//
// Blocks are persistent. Each of two warpgroups holds one panel of dq and dk in registers while a unit's
// items pass by, and makes one of the two P. Three more warps help (helpers.cuh). Delicate units are left
// out.
#include "cuda/launch.h"
#include "cuda/named_barrier.cuh"
#include "ops/delta/cuda/chunked/gradients/hopper/helpers.cuh"
#include "ops/delta/cuda/chunked/gradients/norm.cuh"

namespace headwater::delta::cuda::chunked {
namespace hopper {
namespace {

constexpr int kThreads = (kGroups + 1) * kBlockThreads;
constexpr int kRegisters = 168;
constexpr int kSumRegisters = 232;
constexpr int kHelperRegisters = 40;

using Chunks = Fragment[kChunksPerBlock];

HW_DEVICE void sync_groups() { sync_at<kGroups * kBlockThreads>(1); }

HW_DEVICE Fragment operator+(const Fragment& a, const Fragment& b) {
  return generate([&](int i) { return a[i] + b[i]; });
}

// One warp's 16 channels of a unit's dk and dq.
class UnitSums {
 public:
  HW_DEVICE UnitSums(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  HW_DEVICE void add(ValueStage& values, Notes& notes, unsigned item, unsigned unit) {
    const int count = for_all(notes.item.panels == 1) ? kPanel : kWidth;
    Fragment entering[2][kChunksPerBlock], leaving[1][kChunksPerBlock];
    shared_.state_ring.wait(item);
    sum_overlap(count, notes);
    read_state(entering, kState, values.readers, count);
    shared_.key_ring.wait(unit);
    add_entering(entering[kOperandA], entering[kOperandQ], notes);
    read_state(leaving, kDState, &values.errors, count);
    shared_.state_ring.release_by_lane(item);
    add_leaving(leaving[0], notes);
    make_scores(values, notes);
    shared_.summed[item % kStages].arrive();
    add_pairs();
  }

  // Whole rows are needed for the norms, so they pass through the values' place.
  HW_DEVICE void write(ValueStage& values, const BlockJob& job, const GradientParams& params) const {
#pragma unroll
    for (int n = 0; n < 2 * kChunksPerBlock; ++n) {
      const int operand = n / kChunksPerBlock, c = n % kChunksPerBlock;
      store_transposed(narrow(d_[operand][c]), values.readers[operand].panels[group()], kChunk * c,
                       channel());
    }
    sync_groups();
    const unsigned thread = thread_id() % kBlockThreads;
    const auto to = window(params.d_operands[group()], job.tokens, job.head / params.heads_at_once)
                        .known_vectors()
                        .from_column(thread % kRowLanes * Piece<bf16>::kSize);
#pragma unroll 2
    for (unsigned first = 0; first < kBlock; first += kRowsAtOnce) {
      const unsigned row = first + thread / kRowLanes;
      RowPart<bf16, kGroups> part;
      part.read(shared_.keys[group()], values.readers[group()], row, thread % kRowLanes);
      part.project(to.from_row(row), params.problem.qk_l2norm);
    }
    publish_to_products();  // these writes go before the copy engine's
  }

 private:
  HW_DEVICE int group() const { return warp_ / kBlockWarps; }  // its panel, and its reader
  HW_DEVICE int strip() const { return warp_ % kBlockWarps; }
  HW_DEVICE int channel() const { return strip() * kFragmentSize; }

  // The warp's channels of S or dS', with 16 values for rows.
  HW_DEVICE Left state(int which, int value) const {
    const uint4 x = shared_.states[which][value / kFragmentSize][warp_][lane_id()];
    return {{{x.x, x.y, x.z, x.w}}};
  }

  HW_DEVICE void sum_overlap(int count, Notes& notes) const {
    Fragment products;
#pragma unroll 4
    for (int value = 0; value < count; value += kFragmentSize)
      multiply(products, state(kState, value), state(kDState, value));
    const float sum = sum_lanes(holds_diagonal() ? diagonal(products).x[0] + diagonal(products).x[1] : 0.0F);
    if (lane_id() == 0) notes.sums.warps[warp_].overlap = sum;
  }

  // sums[n] += the state times tiles[n]^T, over `count` values.
  template <int kCount>
  HW_DEVICE void read_state(Fragment (&sums)[kCount][kChunksPerBlock], int which, const Tokens* tiles,
                            int count) const {
    constexpr int kBatch = kPanel / kFragmentSize;
    __builtin_assume(count > 0);
#pragma unroll 1
    for (int first = 0; first < count; first += kPanel) {
      Left rows[kBatch];
#pragma unroll
      for (int d = 0; d < kBatch; ++d) rows[d] = transpose(state(which, first + d * kFragmentSize));
      begin_products(sums[0], sums[kCount - 1]);
#pragma unroll
      for (int i = 0; i < kBatch * kCount; ++i) {
        const int d = i / kCount, n = i % kCount;
        wgmma<bf16, kChunksPerBlock>(sums[n], rows[d],
                                     operand<false>(tiles[n], 0, first + d * kFragmentSize));
      }
      commit_products();
      finish_products(sums[0], sums[kCount - 1]);
    }
  }

  // The warp's channels of q or k.
  HW_DEVICE Fragment given(int operand, int chunk) const {
    return widen(load_transposed<Left>(shared_.keys[operand].panels[group()], kChunk * chunk, channel()));
  }

  HW_DEVICE void add_leaving(const Chunks& to_b, Notes& notes) {
    notes.sums.warps[warp_].leaving.set_column_sums([&](int c) {
      const PerColumn scale = notes.tokens.b_scale.chunk(c) * notes.tokens.to_end.chunk(c);
      d_[kOperandA][c] = d_[kOperandA][c] + to_b[c] * scale;
      return given(kOperandA, c) * to_b[c];
    });
    pin(d_[kOperandA]);  // or the additions wait until the pairs, with their terms in registers
  }

  HW_DEVICE void add_entering(const Chunks& to_a, const Chunks& to_q, Notes& notes) {
    HeadTokens& tokens = notes.tokens;
    notes.sums.warps[warp_].entering.set_column_sums([&](int c) {
      const PerColumn from_start = tokens.from_start.chunk(c);
      const Fragment dq = to_q[c] * (tokens.q_scale.chunk(c) * from_start);
      const Fragment dk = to_a[c] * (tokens.a_scale.chunk(c) * from_start);
      d_[kOperandQ][c] = d_[kOperandQ][c] + dq;
      d_[kOperandA][c] = d_[kOperandA][c] + dk;
      return given(kOperandQ, c) * dq + given(kOperandA, c) * dk;
    });
    pin(d_[0]), pin(d_[1]);
  }

  // Here the rows are the tokens that read.
  HW_DEVICE void make_scores(const ValueStage& values, Notes& notes) const {
    Fragment scores[kChunksPerBlock], products[kChunksPerBlock];
    begin_products();
    multiply_rows<bf16>(scores, values.readers[group()], 0, values.errors);
    multiply_rows<bf16>(products, shared_.keys[group()], 0, shared_.keys[kOperandA]);
    commit_products();
    HeadTokens& tokens = notes.tokens;
    const bool of_q = group() == kOperandQ;
    const PerRow scale = (of_q ? tokens.q_scale : tokens.a_scale).chunk_as_rows(strip());
    const PerRow reader = tokens.g.chunk_as_rows(strip());
    finish_products(scores, products);
    sync_groups();  // the last item's scores are used up

    PerRow read, own;
    notes.sums.warps[warp_].written.set_column_sums([&](int c) {
      const PerColumn writer = tokens.g.chunk(c), b_scale = tokens.b_scale.chunk(c);
      const auto distance = [&](int i) {
        return (strip() - c) * kChunk + Fragment::row(i) - Fragment::column(i);
      };
      const Fragment p = generate([&](int i) {
        return distance(i) + of_q > 0 ? scores[c][i] * scale[i] * exp2_fast(reader[i] - writer[i]) : 0.0F;
      });
      store(narrow(p * b_scale), shared_.scores[group()].panels[0], kChunk * strip(), kChunk * c);
      const Fragment all = p * products[c];
      if (c == strip()) own = diagonal(all);
      const Fragment shares = generate([&](int i) { return distance(i) > 0 ? all[i] : 0.0F; });
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i) read.x[Fragment::row_slot(i)] += shares[i] * b_scale[i];
      return shares;
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = kChunk * strip() + row_token_of(2 * r);
      const float sum = sum_lanes<4>(read.x[r]);
      if (holds_diagonal()) notes.sums.read[group()][token] = sum;
      if (holds_diagonal() && of_q) notes.sums.own[token] = own.x[r];
    }
  }

  HW_DEVICE void add_pairs() {
    publish_to_products();
    sync_groups();  // both scores are whole, and the values are used up
    begin_products(d_[0], d_[1]);
#pragma unroll
    for (int token = 0; token < kBlock; token += kChunk) {
      const auto key = [&](int n) { return operand<true>(shared_.keys[n], token, group() * kPanel); };
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        wgmma<bf16, kChunksPerBlock>(d_[n], key(kOperandA), operand<false>(shared_.scores[n], 0, token));
        wgmma<bf16, kChunksPerBlock>(d_[kOperandA], key(n), operand<true>(shared_.scores[n], token, 0));
      }
    }
    commit_products();
    finish_products(d_[0], d_[1]);
  }

  Shared& shared_;
  const int warp_;
  Fragment d_[2][kChunksPerBlock];  // dk and dq
};

HW_DEVICE void sum_units(Shared& shared, const GradientParams& params, int warp) {
  unsigned number = 0;
#pragma unroll 1
  for (unsigned unit = 0;; ++unit) {
    UnitSums sums(shared, warp);
#pragma unroll 1
    for (bool done = false; !done; ++number) {
      ValueStage& values = shared.values[number % kStages];
      Notes& notes = shared.notes[number % kStages];
      shared.stages.wait(number);
      if (for_all(notes.item.job.tokens.length == 0)) return;
      sums.add(values, notes, number, unit);
      done = for_all(notes.item.ends_unit);
      if (done) sums.write(values, notes.item.job, params);
      shared.stages.release_by_lane(number);
    }
    shared.key_ring.release_by_lane(unit);
  }
}

__global__ __launch_bounds__(kThreads, 1) void gradient_kernel(const __grid_constant__ GradientParams params,
                                                               const __grid_constant__ Maps maps) {
  Shared& shared = pinned_shared_memory<Shared>();
  if (threadIdx.x == 0) {
    constexpr int kSumThreads = kWarps * kWarpSize;
    // A stage is filled by the describing warp and one fetching lane, and read by the sums and the finishing
    // warp.
    shared.stages.init(kWarpSize + 1, kSumThreads + kWarpSize);
    shared.key_ring.init(1, kSumThreads);
    shared.state_ring.init(1, kSumThreads);
    for (Barrier& summed : shared.summed) summed.init(kWarps);
  }
  __syncthreads();

  const int warp = warp_id();
  if (warp < kWarps) {
    set_registers<kRegisters, kSumRegisters>();
    sum_units(shared, params, warp);
  } else {
    set_registers<kRegisters, kHelperRegisters>();
    if (warp == kWarps) fetch_items(shared, params, maps);
    if (warp == kWarps + 1) describe_items(shared, params);
    if (warp == kWarps + 2) finish_items(shared, params);
  }
}

}  // namespace
}  // namespace hopper

bool fits_hopper_gradients(const GradientParams& params) {
  const Problem& problem = params.problem;
  const auto fits = [&](const TokenView& tensor) { return fits_ragged_map(tensor, problem.sequences); };
  return device_info(problem.device.index).hopper && problem.q.dtype == DType::kBFloat16 &&
         padded_key_dim(problem.key_dim) == hopper::kWidth && fits(params.operands[kOperandA]) &&
         fits(params.operands[kOperandQ]) && fits(params.d_o) && fits(params.errors) &&
         fits(params.d_errors) && params.d_operands[kOperandA].vectors &&
         params.d_operands[kOperandQ].vectors;
}

void hopper_gradients(const GradientParams& params, cudaStream_t stream) {
  static_assert(sizeof(hopper::Shared) <= kHopperSharedBytes);
  const Problem& problem = params.problem;
  const auto map = [&](const TokenView& tensor, int heads) {
    return make_ragged_map(tensor, problem.sequences, heads, kBlock);
  };
  const hopper::Maps maps{{map(params.operands[kOperandA], problem.key_heads),
                           map(params.operands[kOperandQ], problem.key_heads)},
                          {map(params.d_errors, problem.value_heads), map(params.d_o, problem.value_heads)},
                          map(params.errors, problem.value_heads)};
  launch(hopper::gradient_kernel,
         {"the gated delta rule's gradients",
          std::min<std::int64_t>(params.units(), device_info(problem.device.index).multiprocessors),
          hopper::kThreads, sizeof(hopper::Shared), stream},
         params, maps);
}

}  // namespace headwater::delta::cuda::chunked
