// A tile's 16 rows: which query and head each is, and where its results go.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/fetch.cuh"
#include "ops/attention/cuda/decode/job.h"
#include "ops/attention/cuda/softmax.cuh"

namespace headwater::attention::cuda::decode {

// The heads of a query's group are neighbours. A row past the last stands for the last.
struct Row {
  int query;  // within the tile
  int head;

  static HW_DEVICE int count(const Problem& problem, const Task& task) {
    return task.queries.size() * problem.group();
  }

  static HW_DEVICE Row of(const Problem& problem, const Task& task, int key_head, int number) {
    const unsigned row = std::min(number, count(problem, task) - 1);
    const unsigned group = problem.group();
    return {static_cast<int>(row / group), static_cast<int>(key_head * group + row % group)};
  }

  HW_DEVICE Slot token(const Task& task) const {
    return {task.extent.queries.batch, task.extent.queries.begin + task.queries.begin + query};
  }
};

// The results pass through shared memory, so that a short loop writes whole rows of any dtype and strides.
template <int kWidth>
struct alignas(16) Outbox {
  float o[kTileRows][kWidth + 8];  // the padding spreads a fragment over the banks
  float lse[kTileRows];

  HW_DEVICE void put(const Fragment (&output)[kWidth / kFragmentSize], const RowTotals& totals) {
    const int row = Fragment::row(0);
    const int column = Fragment::column(0);
#pragma unroll
    for (int n = 0; n < kWidth / kFragmentSize; ++n) {
      const Fragment x = output[n] * totals.factor;
#pragma unroll
      for (int i = 0; i < Fragment::kElements; i += 2) {
        float* pair = &o[row + 8 * Fragment::row_slot(i)][n * kFragmentSize + i / 4 * 8 + column];
        *reinterpret_cast<float2*>(pair) = {x[i], x[i + 1]};
      }
    }
    if (column != 0) return;
    lse[row] = totals.lse.x[0];
    lse[row + 8] = totals.lse.x[1];
  }

  // To the call's results if the tile has one part, and otherwise to the part's slots. Lane r finds row r.
  HW_DEVICE void send(const Job& job, const Task& task, int key_head, bool result_quads) const {
    const Problem& problem = job.problem;
    const int lane = lane_id();
    const int rows = Row::count(problem, task);
    const Row own = Row::of(problem, task, key_head, lane);
    const Slot token = own.token(task);
    const std::int64_t first_slot = task.first_slot + own.query * job.schedule.query_slots;

    const bool whole = task.parts == 1;
    const Forward& target = whole ? job.results : job.partials;
    const Slot slot = whole ? token : Slot{0, first_slot + task.part};
    if (lane < rows) {
      if (target.lse) *target.lse.at<float>(slot.batch, slot.token, own.head) = lse[lane];
      if (job.placements != nullptr && own.head == 0 && task.part == 0)
        job.placements[token.batch * problem.queries.sequences.tokens + token.token] = {first_slot,
                                                                                        task.parts};
    }

    const View view = target.o;
    const std::int64_t own_offset = view.offset(slot.batch, slot.token, own.head);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      send_row(o[row], problem.value_dim, view, __shfl_sync(kAllLanes, own_offset, row),
               result_quads || !whole);
    }
  }

 private:
  static HW_DEVICE void send_row(const float* row, int dim, const View& view, std::int64_t offset,
                                 bool quads) {
    if (quads) {
#pragma unroll 1
      for (int c = kQuad * lane_id(); c < dim; c += kQuad * kWarpSize) {
        const float4 x = *reinterpret_cast<const float4*>(row + c);
        const float quad[] = {x.x, x.y, x.z, x.w};
        store_item(view, offset + c, quad);
      }
    } else {
#pragma unroll 1
      for (int c = lane_id(); c < dim; c += kWarpSize) store_float(view, offset + c * view.stride[3], row[c]);
    }
  }
};

}  // namespace headwater::attention::cuda::decode
