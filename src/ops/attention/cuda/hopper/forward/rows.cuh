// A consumer lane's two rows of a forward tile: which queries and heads they are, and where their results go.
#pragma once

#include "ops/attention/cuda/hopper/forward/tile.cuh"
#include "ops/attention/cuda/hopper/write_rows.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::hopper {

class ForwardRows {
 public:
  HW_DEVICE ForwardRows(const ForwardParams& params, const ForwardTile& tile, int warp)
      : params_(params), tile_(tile), warp_(warp) {}

  HW_DEVICE Band band() const {
    return Band::of_queries(tile_.extent, tile_.queries.begin + query(0), tile_.queries.begin + query(1));
  }

  HW_DEVICE PerRow slopes() const {
    const auto slope = [&](int slot) {
      return load_slope(params_.problem, tile_.sequence, tile_.head + head(slot));
    };
    return {{slope(0), slope(1)}};
  }

  template <int kCount>
  HW_DEVICE void drop(Left (&weights)[kCount], int first_key) const {
    cuda::drop(weights, params_.problem.dropout, tile_.dropout, tile_.queries.begin + warp_ * kFragmentSize,
               first_key);
  }

  // Of the four lanes that share the rows, the first two write one each.
  HW_DEVICE void write_lse(const PerRow& lse) const {
    const View& view = params_.results.lse.first;
    const int slot = lane_id() % 2;
    if (!view || lane_id() % 4 >= 2 || !is_used(slot)) return;
    static_cast<float*>(view.data)[tile_.lse_offset + offset(view, slot)] = slot == 0 ? lse.x[0] : lse.x[1];
  }

  template <typename T, int kCount>
  HW_DEVICE void write_output(const Fragment (&sums)[kCount], const PerRow& factors) const {
    const Problem& problem = params_.problem;
    const View& view = params_.results.o.first;
    const auto row = [&](int slot) {
      return ResultRow{tile_.o_offset + offset(view, slot), is_used(slot) ? problem.value_dim : 0,
                       factors.x[slot] * problem.dropout.gain};
    };
    write_rows<T>(view, {row(0), row(1)}, sums);
  }

 private:
  // These count from the tile's first.
  HW_DEVICE int row(int slot) const { return warp_ * kFragmentSize + Fragment::row(2 * slot); }
  HW_DEVICE int query(int slot) const { return row(slot) * params_.row_to_query >> 16; }
  HW_DEVICE int head(int slot) const { return row(slot) - query(slot) * params_.q.heads; }

  HW_DEVICE std::int64_t offset(const View& view, int slot) const {
    return view.offset(0, static_cast<unsigned>(query(slot)), static_cast<unsigned>(head(slot)));
  }

  HW_DEVICE bool is_used(int slot) const { return query(slot) < tile_.queries.size(); }

  const ForwardParams& params_;
  const ForwardTile& tile_;
  int warp_;
};

}  // namespace headwater::attention::cuda::hopper
