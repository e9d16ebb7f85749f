// The gradients of a chunk's keys, values, betas and decays. A warp owns 16 tokens j, and sums over the
// tokens i >= j that read them. With Gamma the decay from j to i, w that from j to the chunk's end, and dA
// and dC the gradients of the states that leave it:
//
//   J = Gamma (x_i . k_j)      F = Gamma (d_o_i . v_j - y_i . k_j)      M = beta (x_i . k_j) F, for i > j
//
//   dv    = beta (sum_i J d_o_i + w k dC)
//   dk    = beta (sum_i (F x_i - J y_i) + w (v dC^T + k (dA + dA^T)))
//   dbeta = sum_i (x_i . k_j) F + c,      c = w (k dC . v + k dA . k)
//
// A log decay's gradient sums all that passes over its token: pairs within the chunk, the entering states on
// their way to later tokens, earlier tokens on their way out, and the states themselves.
#include "cuda/launch.h"
#include "ops/mesa/cuda/fast/chunk.cuh"

namespace headwater::mesa::cuda::fast {
namespace {

template <int kCount>
struct Shared {
  Checkpoint<kCount> d_state;  // dC, and then dA
  ChunkRows<kCount> x, y, d_o;
  uint4 parked[kStrips][kCount][kWarpSize];  // v, and then k, for want of registers
  Place place;
  SharedTimeline timeline;
  float arriving[kStrips][kChunk];  // M, summed over a warp's j
  ColumnVector<kChunk> departing;   // M, summed over i
  ColumnVector<kChunk> dbeta;       // the pairs' share, and then beta c
  float passing[kStrips];           // <A, dA> + <C, dC>
};

template <int kCount>
class ChunkGradients {
 public:
  HW_DEVICE explicit ChunkGradients(const Params& params) : params_(params), problem_(params.problem) {}

  HW_DEVICE void run() {
    load();
    const Pairs pairs = weigh_pairs();
    const PerRow beta = get_values(shared_.timeline.beta, strip_);
    const PerRow own = get_values(shared_.timeline.log2_decay, strip_);
    const PerRow w = per_row([&](int r) { return exp2_fast(log2_gamma() - own.x[r]); });
    const auto& d_state = shared_.d_state;

    Fragment dv[kCount];
    add_products(dv, pairs.for_d_o, beta, shared_.d_o.matrix.down_columns());
    add_products(dv, k_, beta * w * d_state.unit, d_state.matrix.down_columns());
    write_rows(params_.dv, tokens_, head_, strip_, dv);

    Fragment dk[kCount];
    add_products(dk, unpark(value_unit_), w * d_state.unit, d_state.matrix.along_rows());
    park(k_);
    const PerRow through_values = keys().dot(dk);
    float passing = overlap(params_.forward.key_value);
    __syncthreads();  // dC is used up
    fetch_record(shared_.d_state, own_record<Checkpoint<kCount>>(params_.backward.key_key));
    wait_for_copies();
    __syncthreads();

    passing += overlap(params_.forward.key_key);
    add_products(dk, keys(), w * d_state.unit, d_state.matrix.along_rows());
    add_products(dk, keys(), w * d_state.unit, d_state.matrix.down_columns());
    const PerRow through_both = keys().dot(dk);  // which counts dA twice
    const PerRow c = per_row([&](int r) { return 0.5F * (through_values.x[r] + through_both.x[r]); });
    add_products(dk, pairs.for_x, {{1.0F, 1.0F}}, shared_.x.matrix.down_columns());
    add_products(dk, pairs.for_y, {{-1.0F, -1.0F}}, shared_.y.matrix.down_columns());
#pragma unroll
    for (int n = 0; n < kCount; ++n) dk[n] = dk[n] * beta;
    if (problem_.qk_l2norm) keys().pull_back(dk, norm_factor_);
    write_rows(params_.dk, tokens_, head_, strip_, dk);
    write_scalars(c, passing);
  }

 private:
  // J and F, with the units of the rows that they weigh.
  struct Pairs {
    Rows<kStrips> for_d_o, for_y, for_x;
  };

  HW_DEVICE float log2_gamma() const { return shared_.timeline.log2_decay.at(kChunk - 1); }

  HW_DEVICE void load() {
    const RawRows<kCount> k(params_.k, tokens_, head_, strip_), v(params_.v, tokens_, head_, strip_),
        d_o(params_.d_o, tokens_, head_, strip_);
    fetch_record(shared_.x, own_record<Solved<kCount>>(params_.forward.solved).rows);
    fetch_record(shared_.y, own_record<Solved<kCount>>(params_.backward.solved).rows);
    fetch_record(shared_.d_state, own_record<Checkpoint<kCount>>(params_.backward.key_value));
    if (strip_ == 0) shared_.timeline.fill(problem_, tokens_, head_);
    shared_.d_o.put(strip_, d_o.convert(problem_.q.dtype));
    const Rows<kCount> values = v.convert(problem_.q.dtype);
    park(values);
    value_unit_ = values.unit;
    k_ = k.convert(problem_.q.dtype);
    if (problem_.qk_l2norm) norm_factor_ = k_.normalise();
    wait_for_copies();
    __syncthreads();
  }

  HW_DEVICE void park(const Rows<kCount>& rows) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      shared_.parked[strip_][n][lane_id()] = {rows.x[n].x[0], rows.x[n].x[1], rows.x[n].x[2], rows.x[n].x[3]};
  }

  HW_DEVICE Rows<kCount> unpark(const PerRow& unit) const {
    Rows<kCount> rows;
    __syncwarp();  // or the compiler never lets go of them
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const uint4 words = shared_.parked[strip_][n][lane_id()];
      rows.x[n] = {{{words.x, words.y, words.z, words.w}}};
    }
    rows.unit = unit;
    return rows;
  }

  HW_DEVICE Rows<kCount> keys() const { return unpark(k_.unit); }

  // own . theirs, for the tokens of strip n.
  static HW_DEVICE Fragment dots(const Rows<kCount>& own, const ChunkRows<kCount>& theirs, int n) {
    Fragment sums[1];
    multiply_all(sums, own.x, [&](int /*first*/, int d) { return theirs.matrix.along_rows()(n, d); });
    return sums[0] * own.unit * theirs.units.load(n * kFragmentSize);
  }

  static HW_DEVICE Rows<kStrips> to_weigh(const Fragment (&weights)[kStrips], const ChunkRows<kCount>& rows) {
    Fragment scaled[kStrips];
#pragma unroll
    for (int n = 0; n < kStrips; ++n) scaled[n] = weights[n] * rows.units.load(n * kFragmentSize);
    Rows<kStrips> rounded(scaled);
#pragma unroll
    for (int i = 0; i < 4 * kStrips;
         ++i) {  // or the compiler rounds them only at their use, and keeps them wide
      std::uint32_t& pair = rounded.x[i / 4].x[i % 4];
      pair = opaque(static_cast<int>(pair));
    }
    return rounded;
  }

  HW_DEVICE Pairs weigh_pairs() const {
    const PerRow own = get_values(shared_.timeline.log2_decay, strip_);
    const PerRow beta = get_values(shared_.timeline.beta, strip_);
    Fragment j[kStrips], f[kStrips], dbeta, departing;
#pragma unroll
    for (int n = 0; n < kStrips; ++n) {
      if (n < strip_) {  // These tokens come before the warp's.
        if (lane_id() < kFragmentSize) shared_.arriving[strip_][n * kFragmentSize + lane_id()] = 0.0F;
        continue;
      }
      const PerColumn theirs = shared_.timeline.log2_decay.load(n * kFragmentSize);
      const auto distance = [&](int i) {
        return (n - strip_) * kFragmentSize + Fragment::column(i) - Fragment::row(i);
      };
      const Fragment decay =
          generate([&](int i) { return distance(i) >= 0 ? exp2_fast(theirs[i] - own[i]) : 0.0F; });
      const Fragment with_x = dots(k_, shared_.x, n), with_y = dots(k_, shared_.y, n),
                     with_d_o = dots(unpark(value_unit_), shared_.d_o, n);
      j[n] = with_x * decay;
      f[n] = generate([&](int i) { return decay[i] * (with_d_o[i] - with_y[i]); });

      const Fragment m =
          generate([&](int i) { return distance(i) > 0 ? beta[i] * with_x[i] * f[n][i] : 0.0F; });
      dbeta = generate([&](int i) { return fmaf(with_x[i], f[n][i], dbeta[i]); });
      departing = generate([&](int i) { return departing[i] + m[i]; });
      put_column_sums(shared_.arriving[strip_] + n * kFragmentSize, m);
    }
    put_values(shared_.dbeta, strip_, row_sums<1>([&](int /*n*/, int i) { return dbeta[i]; }));
    put_values(shared_.departing, strip_, row_sums<1>([&](int /*n*/, int i) { return departing[i]; }));
    return {to_weigh(j, shared_.d_o), to_weigh(j, shared_.y), to_weigh(f, shared_.x)};
  }

  // This thread's share of the inner product of an entering state with the gradient in shared memory.
  HW_DEVICE float overlap(void* states) const {
    const auto& state = own_record<Checkpoint<kCount>>(states);
    const auto* const a = reinterpret_cast<const Piece<fp16>*>(&state.matrix) + threadIdx.x;
    const auto* const b = reinterpret_cast<const Piece<fp16>*>(&shared_.d_state.matrix) + threadIdx.x;
    float sum = 0.0F;
#pragma unroll 8
    for (int piece = 0; piece < kCount * kCount * kWarpSize; piece += kChunkThreads) {
      const Piece<fp16> first = a[piece], second = b[piece];
#pragma unroll
      for (int i = 0; i < Piece<fp16>::kSize; ++i) sum = fmaf(first[i], second[i], sum);
    }
    return sum * state.unit * shared_.d_state.unit;
  }

  HW_DEVICE void write_scalars(const PerRow& c, float passing) const {
    const auto index = [&](int token) {
      return (tokens_.batch * problem_.sequences.tokens + tokens_.begin + token) * problem_.heads + head_;
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = strip_ * kFragmentSize + Fragment::row(2 * r);
      if (lane_id() % 4 == 0 && token < tokens_.length)
        params_.sums.d_beta[index(token)] = shared_.dbeta.at(token) + c.x[r];
    }
    __syncwarp();
    put_values(shared_.dbeta, strip_, get_values(shared_.timeline.beta, strip_) * c);
    passing = sum_lanes(passing);
    if (lane_id() == 0) shared_.passing[strip_] = passing;
    __syncthreads();
    if (strip_ != 0) return;

    // Each lane takes two tokens.
    auto& entering = own_record<Solved<kCount>>(params_.backward.solved).notes;
    const auto ending = [&](int t) {
      const auto& arriving = shared_.arriving;
      return entering.at(t) +
             (arriving[0][t] + arriving[1][t] + arriving[2][t] + arriving[3][t] - shared_.departing.at(t));
    };
    const auto before = [](float pair) {
      const float inclusive = __shfl_up_sync(kAllLanes, running_sum_of_lanes<kWarpSize>(pair), 1);
      return lane_id() == 0 ? 0.0F : inclusive;
    };
    const auto after = [&](float pair) {
      return __shfl_xor_sync(kAllLanes, before(__shfl_xor_sync(kAllLanes, pair, kWarpSize - 1)),
                             kWarpSize - 1);
    };
    const int t = 2 * lane_id();
    const float ends[] = {ending(t), ending(t + 1)};
    const float leaves[] = {shared_.dbeta.at(t), shared_.dbeta.at(t + 1)};
    const float common = before(leaves[0] + leaves[1]) + after(ends[0] + ends[1]) + ends[1] +
                         exp2_fast(log2_gamma()) * sum_lanes<kStrips>(shared_.passing[lane_id() % kStrips]);
    write_decay(index(t), t, common + ends[0]);
    write_decay(index(t + 1), t + 1, common + leaves[0]);
  }

  // Nothing passes over a decay of 0, and a steep gate would magnify what the sums leave of that.
  HW_DEVICE void write_decay(std::int64_t index, int token, float gradient) const {
    auto& sums = shared_.timeline.log2_decay;
    const bool cuts = sums.at(token) - (token > 0 ? sums.at(token - 1) : 0.0F) < kSteepest + 1.0F;
    if (token < tokens_.length) params_.sums.d_log_decay[index] = cuts ? 0.0F : gradient;
  }

  const Params& params_;
  const Problem& problem_;
  Shared<kCount>& shared_ = shared_memory<Shared<kCount>>();
  const Span& tokens_ = shared_.place.block.span;
  const int& head_ = shared_.place.head;
  const int strip_ = warp_id();
  Rows<kCount> k_;
  PerRow value_unit_, norm_factor_;
};

template <int kCount>
__global__ void __launch_bounds__(kChunkThreads, 2) gradient_kernel(const __grid_constant__ Params params) {
  Place& place = shared_memory<Shared<kCount>>().place;
  if (!place.find(params.problem)) return;
  if (params.doubtful[place.block.sequence * params.problem.heads + place.head] == 0)
    ChunkGradients<kCount>(params).run();
}

template <int kCount>
void launch_width(const Params& params, cudaStream_t stream) {
  static_assert(sizeof(Shared<kCount>) <= kPortableSharedBytes);
  const Problem& problem = params.problem;
  launch(gradient_kernel<kCount>,
         {"MesaNet's gradients", problem.sequences.block_capacity(kChunk) * problem.heads, kChunkThreads,
          sizeof(Shared<kCount>), stream},
         params);
}

}  // namespace

void launch_gradients(const Params& params, cudaStream_t stream) {
  (fragments_of(params.problem) == 4 ? launch_width<4> : launch_width<8>)(params, stream);
}

}  // namespace headwater::mesa::cuda::fast
