// The four ways in which a warp brings a step's keys, or values, to shared memory.
//
// Each finds its pages first, and only then calls acquire(), which waits for the buffer and returns the
// barrier to arrive on. Rows past the run's end become zeros, and their memory is not read.
#pragma once

#include <cstdint>
#include <numeric>

#include "cuda/tma.cuh"
#include "ops/attention/cuda/hopper/forward/tile.cuh"
#include "ops/attention/cuda/hopper/pair.cuh"

namespace headwater::attention::cuda::hopper {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

struct KeySource {
  const RaggedMap& map;
  const View& view;
  int dim;
  const Pages& pages;

  static HW_DEVICE KeySource of_keys(const ForwardParams& params) {
    return {params.k, params.problem.k, params.problem.key_dim, params.pages};
  }
  static HW_DEVICE KeySource of_values(const ForwardParams& params) {
    return {params.v, params.problem.v, params.problem.value_dim, params.pages};
  }
};

struct KeyRun {
  int row;  // of the tensor, or of the page table
  int position;
  int head;
  int count;

  template <int kKeys>
  static HW_DEVICE KeyRun of(const ForwardTile& tile, int step) {
    const int first = tile.keys.begin + step * kKeys;
    return {static_cast<int>(tile.extent.keys.batch), static_cast<int>(tile.extent.keys.begin) + first,
            tile.key_head, min(kKeys, tile.keys.end - first)};
  }
};

// One box. One thread arrives.
template <int kKeys, int kDim, typename Acquire>
HW_DEVICE void fetch_run(WideTile<kKeys, kDim>& to, const KeySource& source, const KeyRun& run,
                         Acquire acquire) {
  Barrier& loaded = acquire();
  if (!elect_one()) return;
  fetch_tokens(to, source.map, {run.row, run.position, run.head, 0}, run.count, loaded);
  loaded.arrive();
}

// The same for both blocks of a pair, which meet once each has room.
template <int kKeys, int kDim, typename Acquire>
HW_DEVICE void share_run(WideTile<kKeys, kDim>& to, const KeySource& source, const KeyRun& run,
                         Meetings& fetchers, Acquire acquire) {
  Barrier& loaded = acquire();
  if (!elect_one()) return;
  fetchers.meet();
  fetch_tokens_as_pair(to, source.map, {run.row, run.position, run.head, 0}, run.count, loaded);
  loaded.arrive();
}

// Several boxes that each lie in one page, and are looked up and fetched by a lane. One thread arrives.
template <int kKeys, int kDim, typename Acquire>
HW_DEVICE void fetch_pages(WideTile<kKeys, kDim>& to, const KeySource& source, const KeyRun& run,
                           Acquire acquire) {
  const Pages& pages = source.pages;
  const int box = source.map.tokens;
  const int own = lane_id() * box;
  const std::uint32_t entry = own < run.count ? pages.entry(pages.row(run.row), run.position + own) : 0;
  Barrier& loaded = acquire();
  if (own < kKeys) {
    const Corner corner{static_cast<int>(pages.page(entry)),
                        static_cast<int>(pages.token(run.position + own)), run.head, 0};
    fetch_tokens(to, source.map, corner, min(max(run.count - own, 0), box), loaded, own);
  }
  __syncwarp();
  if (elect_one()) loaded.arrive();
}

// Whichever of those two the source needs.
template <bool kMayBePaged, int kKeys, int kDim, typename Acquire>
HW_DEVICE void fetch_boxes(WideTile<kKeys, kDim>& to, const KeySource& source, const KeyRun& run,
                           Acquire acquire) {
  if (kMayBePaged && source.pages) {
    fetch_pages(to, source, run, acquire);
  } else {
    fetch_run(to, source, run, acquire);
  }
}

// Each lane looks up one row in each batch, and eight lanes then copy a row. It leaves the arrival to the
// caller.
template <int kKeys, int kDim, typename Acquire>
HW_DEVICE void gather_rows(WideTile<kKeys, kDim>& to, const KeySource& source, const KeyRun& run,
                           Acquire acquire) {
  constexpr int kBatch = std::gcd(kKeys, kWarpSize);
  constexpr int kBatches = kKeys / kBatch;
  const Pages& pages = source.pages;
  const int own_row = lane_id() / 8;
  const int own_piece = lane_id() % 8;
  const auto position = [&](int batch) {
    return run.position + min(batch * kBatch + 4 * own_piece + own_row, run.count - 1);
  };
  const auto stride = [&](int axis) { return static_cast<std::uint32_t>(source.view.stride[axis] >> 3); };
  std::uint32_t starts[kBatches];  // of the rows, in pieces of 16 bytes
#pragma unroll
  for (int i = 0; i < kBatches; ++i)
    starts[i] = run.count > 0 ? pages.entry(pages.row(run.row), position(i)) : 0;
#pragma unroll
  for (int i = 0; i < kBatches; ++i)
    starts[i] =
        pages.page(starts[i]) * stride(0) + pages.token(position(i)) * stride(1) + run.head * stride(2);

  const uint4* const first = opaque(static_cast<const uint4*>(source.view.data) + own_piece);
  const uint4* from[kBatch / 4];
  const auto next_batch = [&] {
#pragma unroll
    for (int i = 0; i < kBatch / 4; ++i) from[i] = opaque(first + __shfl_sync(kAllLanes, starts[0], i, 8));
#pragma unroll
    for (int i = 1; i < kBatches; ++i) starts[i - 1] = starts[i];
  };
  next_batch();
  acquire();

  // A copy holds its address's register for long. Unrolled, all would use the same one, and wait for each
  // other.
#pragma unroll 1
  for (int batch = 0; batch < kKeys; batch += kBatch, next_batch()) {
#pragma unroll
    for (int row = 0; row < kBatch; row += 4) {
#pragma unroll
      for (int panel = 0; panel < WideTile<kKeys, kDim>::kPanels; ++panel) {
        copy_async(&to.panels[panel].piece(row, 0, own_row, own_piece) + batch * kPanelWidth / 8,
                   from[row / 4] + panel * 8,
                   row < run.count - batch - own_row && 8 * own_piece < source.dim - panel * kPanelWidth);
      }
    }
  }
}

}  // namespace headwater::attention::cuda::hopper
