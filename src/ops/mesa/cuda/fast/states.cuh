// The two states at every chunk boundary, or their gradients. Each is a decayed sum of outer products,
//
//   S' = gamma S + sum_t c_t a_t b_t^T
//
//   forward:   A from (k, k) and C from (k, v),        with c = beta times the decay to the chunk's end
//   backward:  dA from (x, -y) and dC from (x, d_o),   with c = the decay from the chunk's start
//
// A block takes one matrix of one head through its sequence. Some warps hold 16 of its rows each, in
// registers, while eight others make the next chunk ready (feed.cuh). The matrix is kept in a unit that
// follows a bound on its elements, so it fits fp16 without a search for the largest.
#pragma once

#include "cuda/launch.h"
#include "cuda/overlap.cuh"
#include "ops/mesa/cuda/fast/feed.cuh"

namespace headwater::mesa::cuda::fast {

// One of the warps that hold the matrix.
template <int kCount, bool kBackward>
class StateScan {
  using Shared = ScanShared<kCount>;
  static constexpr int kWidth = Shared::kWidth;

 public:
  HW_DEVICE StateScan(const Params& params, const Track<kBackward>& track, Shared& shared, int warp)
      : params_(params), track_(track), shared_(shared), warp_(warp) {}

  HW_DEVICE void run() {
    load_state(pick(kBackward ? params_.d_final : params_.problem.initial));
    Meeting<kCount>::by_holder();  // the rows take the matrix's place
    auto* checkpoint = &record<Checkpoint<kCount>>(track_.of_values ? params_.key_value : params_.key_key,
                                                   track_.number_at(0));
    if (track_.chunks > 0) fetch_forward_state(*checkpoint);
    for (int step = 0; step < track_.chunks; ++step) {
      save(*checkpoint);
      checkpoint += kBackward ? -params_.problem.heads : params_.problem.heads;
      if (step + 1 < track_.chunks) fetch_forward_state(*checkpoint);
      Meeting<kCount>::by_holder();  // this step's rows are whole, and the previous one's are used up
      advance(step % Shared::kStages);
    }
    store_state(pick(kBackward ? params_.d_initial : params_.final));
  }

 private:
  static constexpr float kLargest = 16384.0F;  // the bound is less than twice this many units

  HW_DEVICE const View& pick(const States& states) const {
    return track_.of_values ? states.key_value : states.key_key;
  }

  // Before its gradient takes its place.
  HW_DEVICE void fetch_forward_state(const Checkpoint<kCount>& from) {
    if constexpr (kBackward) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) forward_state_.x[n] = from.matrix.get(warp_, n);
    }
  }

  HW_DEVICE void save(Checkpoint<kCount>& to) const {
    if constexpr (kBackward) {
      const PerRow dots =
          row_sums<kCount>([&](int n, int i) { return forward_state_.at(n, i) * state_[n][i]; });
      const float overlap = sum_lanes<8>(dots.x[0] + dots.x[1], 4);
      if (lane_id() == 0) to.overlaps[warp_] = overlap;
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) to.matrix.put(warp_, n, narrow<fp16>(state_[n]));
    if (threadIdx.x == 0) (kBackward ? to.gradient_unit : to.unit) = unit_;
  }

  // Decays the matrix by gamma, and picks a unit that leaves its elements room to grow by `growth`. Returns
  // that unit's reciprocal.
  HW_DEVICE float decay(float gamma, float growth) {
    bound_ = fmaf(gamma, bound_, growth);
    const float unit = power_below(bound_ / kLargest);
    const float factor = gamma * unit_ * reciprocal(unit);
    scale_rows(state_, {{factor, factor}});
    unit_ = unit;
    return reciprocal(unit);
  }

  HW_DEVICE void advance(int stage) {
    const Timeline& timeline = shared_.timelines[stage];
    const float total = timeline.at(kChunk - 1);
    TokenPair weights = TokenPair::products(shared_.units[stage][0], shared_.units[stage][1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      weights.x[i] *= kBackward ? (track_.of_values ? 1.0F : -1.0F) * exp2_fast(timeline.at(token))
                                : timeline.beta.at(token) * exp2_fast(total - timeline.at(token));
    }
    // In their rows' units, the elements of a and of b are below 2.
    const float growth = 4.0F * sum_lanes(fabsf(weights.x[0]) + fabsf(weights.x[1]));
    const WeightedColumns a(shared_.rows[stage][0], warp_ * kFragmentSize, weights,
                            decay(exp2_fast(total), growth));
    start_product<Form::kAB, Result::kAdded>(state_, a.x, shared_.rows[stage][1]);
    finish_product(state_);
  }

  // Calls f(element of the state, its place in shared memory) for this thread's.
  template <typename F>
  HW_DEVICE void for_each_own(F f) {
    float* const first =
        &shared_.passage.matrix[warp_ * kFragmentSize + Fragment::row(0)][Fragment::column(0)];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int i = 0; i < Fragment::kElements; ++i)
        f(state_[n][i],
          first[Fragment::row_offset(i) * (kWidth + 1) + n * kFragmentSize + Fragment::column_offset(i)]);
    }
  }

  // Calls f(row, column, its address, whether the view has it), with neighbouring threads at neighbouring
  // addresses.
  template <typename F>
  HW_DEVICE void for_each_given(const View& view, F f) const {
    const bool transposed = view.stride[3] > view.stride[2];
    const int rows = params_.problem.key_dim, columns = track_.of_values ? params_.problem.value_dim : rows;
    const int fast = static_cast<int>(threadIdx.x) % kWidth, first = static_cast<int>(threadIdx.x) / kWidth;
    float* at = view.at<float>(track_.sequence, opaque(track_.head), transposed ? fast : first,
                               transposed ? first : fast);
    const std::int64_t step = 2 * view.stride[transposed ? 3 : 2];
#pragma unroll 16
    for (int skipped = 0; skipped < kWidth; skipped += 2, at += step) {
      const int row = transposed ? fast : first + skipped, column = transposed ? first + skipped : fast;
      f(row, column, at, row < rows && column < columns);
    }
  }

  HW_DEVICE void load_state(const View& view) {
    if (!view) return;
    float largest = 0.0F;
    for_each_given(view, [&](int row, int column, const float* from, bool inside) {
      const float element = inside ? *from : 0.0F;
      shared_.passage.matrix[row][column] = element;
      largest = fmaxf(largest, fabsf(element));
    });
    largest = max_lanes(largest);
    if (lane_id() == 0) shared_.passage.largest[warp_] = largest;
    Meeting<kCount>::of_holders();
    if (const View& copy = pick(params_.copy_of_initial)) {
      for_each_given(copy, [&](int row, int column, float* to, bool inside) {
        if (inside) *to = shared_.passage.matrix[row][column];
      });
    }
    for_each_own([](float& element, float given) { element = given; });
    unit_ = 1.0F;
    decay(1.0F, max_lanes<kCount>(shared_.passage.largest[lane_id() % kCount]));
  }

  HW_DEVICE void store_state(const View& view) {
    if (!view) return;
    Meeting<kCount>::of_holders();  // the matrix takes the rows' place
    for_each_own([&](float element, float& to) { to = element * unit_; });
    Meeting<kCount>::of_holders();
    for_each_given(view, [&](int row, int column, float* to, bool inside) {
      const float element = shared_.passage.matrix[row][column],
                  mirrored = shared_.passage.matrix[column][row];
      if (inside) *to = track_.of_values ? element : 0.5F * (element + mirrored);
    });
  }

  const Params& params_;
  const Track<kBackward>& track_;
  Shared& shared_;
  int warp_;

  Fragment state_[kCount];
  Rows<kCount> forward_state_;
  float unit_ = 0.0F;
  float bound_ = 0.0F;
};

template <int kCount, bool kBackward, bool kHopper>
__global__ void __launch_bounds__(kScanThreads<kCount>, 1)
    state_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  auto& shared = pinned_shared_memory<ScanShared<kCount>>();
  const Track<kBackward> track(params.problem);
  if (const int warp = warp_id(); warp < kCount) {
    StateScan<kCount, kBackward>(params, track, shared, warp).run();
  } else {
    Feed<kCount, kBackward>(params, track, shared, warp - kCount).run();
  }
}

template <int kCount, bool kHopper>
void launch_states(const Params& params, bool backward, cudaStream_t stream) {
  static_assert(sizeof(ScanShared<kCount>) <= kPortableSharedBytes);
  const Problem& problem = params.problem;
  launch(backward ? state_kernel<kCount, true, kHopper> : state_kernel<kCount, false, kHopper>,
         {"MesaNet's states", 2 * problem.sequences.count * problem.heads, kScanThreads<kCount>,
          sizeof(ScanShared<kCount>), stream, true},
         params);
}

}  // namespace headwater::mesa::cuda::fast
