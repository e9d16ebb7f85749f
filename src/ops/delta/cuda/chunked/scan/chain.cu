// Chains the segments of each sequence.
//
// A segment turns the state S that enters it into A + B S, and its summary is [A | B]. A block carries 16
// value columns of one head's S through the segments, 16 keys to a warp, and overwrites each A with the S
// that enters there. The product has split operands, but for B's diagonal, which stays in fp32: so a state
// that is only kept or only decays loses nothing.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/split.cuh"
#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {
namespace {

using namespace headwater::cuda;

using Entering = Split<HalfTile<kMaxHeadDim, kFragmentSize>>;

// Fragments hold rows and columns in this order, so that a lane's four columns are neighbours.
HW_DEVICE int own_key(int element) {
  return warp_id() * kFragmentSize + lane_id() / 8 * 4 + Fragment::row_slot(element) * 2 + lane_id() / 4 % 2;
}

HW_DEVICE int own_column(int element) { return lane_id() % 4 * 4 + Fragment::column_slot(element); }

// A warp's rows of one summary. Past the last key they are zeros.
class SummaryRows {
 public:
  HW_DEVICE SummaryRows(const Summaries& summaries, int keys, std::int64_t segment, int head)
      : key_(own_key(0)),
        column_(own_column(0)),
        keys_(keys),
        b_(summaries.b_column),
        width_(b_ + whole_quads(keys)),
        first_(summaries.matrices.at<float>(segment, head, key_, column_)) {}

  // Those of the summary that lies so many floats further.
  HW_DEVICE SummaryRows operator+(std::int64_t floats) const {
    SummaryRows rows = *this;
    rows.first_ += floats;
    return rows;
  }

  HW_DEVICE Fragment load(int column) const {
    PerColumn rows[2] = {};
    for_each_row(column, [&](int r, float& x) { rows[r] = reinterpret_cast<PerColumn&>(x); });
    return generate([&](int i) { return rows[Fragment::row_slot(i)][i]; });
  }

  HW_DEVICE void store(int column, const Fragment& a) const {
    for_each_row(column, [&](int r, float& x) {
      reinterpret_cast<float4&>(x) = {a[2 * r], a[2 * r + 1], a[2 * r + 4], a[2 * r + 5]};
    });
  }

  HW_DEVICE void fetch_b(float4& to, int r, int key, bool exists) const {
    copy_async(reinterpret_cast<uint4*>(&to), element(r, b_ + key), exists && has(r, b_ + key));
  }

  HW_DEVICE PerRow diagonal_of_b() const {
    PerRow diagonal;
    for_each_row(b_ + key_ - column_, [&](int r, float& x) { diagonal.x[r] = (&x)[2 * r]; });
    return diagonal;
  }

 private:
  HW_DEVICE bool has(int r, int column) const { return key_ + 2 * r < keys_ && column < width_ - column_; }
  HW_DEVICE float* element(int r, int column) const { return first_ + 2 * r * width_ + column; }

  template <typename F>
  HW_DEVICE void for_each_row(int column, F f) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (has(r, column)) f(r, *element(r, column));
    }
  }

  int key_, column_;  // the lane's first
  int keys_, b_, width_;
  float* first_;
};

// A warp's rows of B, in the order of their use. They pass through a queue in shared memory, where each lane
// has places of its own. Loads to registers cannot run a link ahead: a wait for one is a wait for later ones.
template <int kFragments, int kDepth>
class Transitions {
 public:
  using Queue = float4[kDepth][2][kFragments * kWarpSize];

  HW_DEVICE Transitions(Queue& queue, const SummaryRows& first, bool exists) : queue_(queue) {
#pragma unroll
    for (int n = 0; n < kDepth; ++n) request(first, n, exists);
  }

  // B S, less its diagonal's share.
  HW_DEVICE Fragment mix(const SummaryRows& rows, const SummaryRows& next, bool has_next,
                         const Entering& entering) {
    const int own = warp_id();
    const Fragment off_diagonal = with_diagonal(generate([](int) { return 1.0F; }), {});
    Fragment sums[2];
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      wait_for_copy_groups<kDepth - 1>();
      const PerColumn two[] = {reinterpret_cast<PerColumn&>(place(n, 0)),
                               reinterpret_cast<PerColumn&>(place(n, 1))};
      Fragment b = generate([&](int i) { return two[Fragment::row_slot(i)][i]; });
      if (n == own) b = b * off_diagonal;
      multiply(sums[n % 2], Fine::round(b), load_transposed<Right>(entering, n * kFragmentSize));
      n + kDepth < kFragments ? request(rows, n + kDepth, true)
                              : request(next, n + kDepth - kFragments, has_next);
    }
    return generate([&](int i) { return sums[0][i] + sums[1][i]; });
  }

 private:
  HW_DEVICE float4& place(int n, int row) const { return queue_[n % kDepth][row][threadIdx.x]; }

  HW_DEVICE void request(const SummaryRows& rows, int n, bool exists) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) rows.fetch_b(place(n, r), r, n * kFragmentSize, exists);
    commit_copies();
  }

  Queue& queue_;
};

template <int kFragments>
struct Shared {
  using Rows = Transitions<kFragments, std::min(kFragments, 64 / kFragments)>;

  Entering states[2];  // With two, no one still reads the one that is written next.
  typename Rows::Queue queue;
};

// For up to kFragments * 16 keys.
template <int kFragments>
__global__ __launch_bounds__(kFragments* kWarpSize) void chain_kernel(
    const __grid_constant__ ScanParams scan, const __grid_constant__ Summaries summaries) {
  auto& [states, queue] = pinned_shared_memory<Shared<kFragments>>();
  const Problem& problem = scan.problem;
  const unsigned slices = ceil_div(problem.value_dim, kFragmentSize);
  const std::int64_t sequence = blockIdx.x / slices / problem.value_heads;
  const int head = blockIdx.x / slices % problem.value_heads;
  const int first_key = warp_id() * kFragmentSize;
  const int first_value = blockIdx.x % slices * kFragmentSize;
  const auto for_each_element = [&](const View& state, auto f) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) {
      const int key = own_key(i), value = first_value + own_column(i);
      if (key < problem.key_dim && value < problem.value_dim) f(i, state.offset(0, head, key, value));
    }
  };

  Fragment s;
  if (const View from = slot_of(scan.first_state, problem.pool.read.of(sequence)))
    for_each_element(from, [&](int i, std::int64_t offset) { s[i] = load_float(from, offset); });
  const int segments = ceil_div<std::int64_t>(problem.sequences.span(sequence).length, summaries.segment);
  const std::int64_t first = problem.sequences.first_block(sequence, summaries.segment);
  const std::int64_t link = (scan.reverse ? -1 : 1) * summaries.matrices.stride[0];
  SummaryRows rows(summaries, problem.key_dim, first + (scan.reverse ? segments - 1 : 0), head);
  typename Shared<kFragments>::Rows transitions(queue, rows, segments > 0);
#pragma unroll 1
  for (int step = 0; step < segments; ++step, rows = rows + link) {
    const Fragment a = rows.load(first_value);
    const PerRow kept = rows.diagonal_of_b();
    store(Fine::round(s), states[step % 2], first_key);
    __syncthreads();
    const Fragment mixed = transitions.mix(rows, rows + link, step + 1 < segments, states[step % 2]);
    rows.store(first_value, s);
    s = generate([&](int i) { return fmaf(kept[i], s[i], a[i] + mixed[i]); });
  }
  wait_for_copies();
  if (const View to = slot_of(scan.last_state, problem.pool.write.of(sequence)))
    for_each_element(to, [&](int i, std::int64_t offset) { store_float(to, offset, s[i]); });
}

}  // namespace

void chain_segments(const ScanParams& scan, const Summaries& summaries, cudaStream_t stream) {
  const Problem& problem = scan.problem;
  const auto launch_for = [&]<int kFragments>() {
    static_assert(sizeof(Shared<kFragments>) <= kPortableSharedBytes);
    launch(chain_kernel<kFragments>,
           {"the delta rule's chain",
            problem.sequences.count * problem.value_heads * ceil_div(problem.value_dim, kFragmentSize),
            kFragments * kWarpSize, sizeof(Shared<kFragments>), stream},
           scan, summaries);
  };
  const int key_dim = padded_key_dim(problem.key_dim);
  if (key_dim == 64) return launch_for.operator()<4>();
  key_dim == 128 ? launch_for.operator()<8>() : launch_for.operator()<16>();
}

}  // namespace headwater::delta::cuda::chunked
