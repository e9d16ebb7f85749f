// A tile of either forward kernel.
#pragma once

#include "cuda/tma.cuh"
#include "ops/attention/cuda/hopper/forward/params.h"
#include "ops/attention/cuda/scores.cuh"

namespace headwater::attention::cuda::hopper {

// Some queries of some heads, and the keys that they attend to. Row r is query r / heads and head r % heads.
struct ForwardTile {
  Extent extent;
  Interval queries;
  Interval keys;
  Interval unmasked;                  // the steps whose keys every query sees
  std::int64_t o_offset, lse_offset;  // of the first row
  int key_head;
  DropoutBits dropout;
  int sequence;
  int head;          // the first
  bool ends_bundle;  // the finder claims the next bundle as this tile's keys run low
  int steps;         // at least 1; 0 marks the end of the work

  HW_DEVICE Corner first_query() const {
    return {static_cast<int>(extent.queries.batch), static_cast<int>(extent.queries.begin) + queries.begin,
            head, 0};
  }
};

// Where a tile lies. A block can do nothing until it knows its first, so a dense batch takes a short cut.
struct TileSite {
  Place place;
  Extent extent;

  HW_DEVICE TileSite(const ForwardParams& params, unsigned ticket) {
    const Problem& problem = params.problem;
    const Order order{params.order.block, params.order.lanes, params.order.section};  // the rest is constant
    if (ticket < params.tile_count)
      place = order.place(problem.queries.sequences, params.tile_count - 1 - ticket);
    if (params.ragged) {
      extent = problem.extent(place.sequence);
    } else {
      extent = {{place.sequence, 0, problem.queries.sequences.tokens},
                {place.sequence, 0, problem.keys.sequences.tokens},
                problem.mask};
    }
  }

  HW_DEVICE bool is_used() const { return place.first >= 0 && place.first < extent.query_count(); }
};

// The lane's own tile of a bundle.
HW_DEVICE TileSite own_site(const ForwardParams& params, unsigned bundle) {
  return {params,
          lane_id() < params.bundles.size ? params.bundles.ticket(bundle, lane_id()) : params.tile_count};
}

template <typename Config>
HW_DEVICE void describe_tile(const ForwardParams& params, const TileSite& site, ForwardTile& tile) {
  const Problem& problem = params.problem;
  constexpr int kKeys = Config::kKeys;
  auto [place, extent] = site;
  const Interval queries{place.first, min(place.first + params.order.block, extent.query_count())};
  const unsigned lane_head = place.lane * params.q.heads;
  const int split = params.results.splits == 1 ? 0 : static_cast<int>(lane_head / problem.heads);
  const int head = static_cast<int>(lane_head) - split * problem.heads;
  Interval keys = extent.keys_seen_by(queries);
  if (Config::kOptions && problem.dropout) {
    keys.begin &= -kDropoutBlock;
    tile.dropout = {problem.dropout, std::int64_t{place.sequence} * problem.heads + head};
  }
  if (params.results.splits > 1) keys = keys.part(split, params.results.splits, kKeys);
  if (keys.size() == 0) {  // One step that sees nothing writes the empty rows.
    keys = {};
    extent.keys.length = 0;
  }
  const Interval common = extent.keys_seen_by_all(queries);
  const Span& span = extent.queries;

  tile.extent.queries = span;  // The whole extent would be copied byte by byte.
  tile.extent.keys = extent.keys;
  tile.extent.mask = extent.mask;
  tile.queries = queries;
  tile.keys = keys;
  tile.unmasked = {ceil_div(max(common.begin - keys.begin, 0), kKeys),
                   max(min(common.end, keys.end) - keys.begin, 0) / kKeys};
  tile.o_offset = params.results.o.offset(split, span.batch, span.begin + queries.begin, head);
  tile.lse_offset = params.results.lse.offset(split, span.batch, span.begin + queries.begin, head);
  tile.key_head = static_cast<int>(static_cast<unsigned>(head) / params.group);
  tile.sequence = place.sequence;
  tile.head = head;
  tile.steps = max(ceil_div(keys.size(), kKeys), 1);
}

// By one thread, which also arrives.
template <int kRows, int kDim>
HW_DEVICE void fetch_queries(WideTile<kRows, kDim>& to, const ForwardParams& params, const ForwardTile& tile,
                             Barrier& loaded) {
  fetch_tokens(to, params.q, tile.first_query(), tile.queries.size(), loaded);
  loaded.arrive();
}

// By a whole warp.
HW_DEVICE void take_head_start(const ForwardParams& params) {
#pragma unroll
  for (const HeadStart& start : params.head_starts) {
    if (blockIdx.x < start.pieces && elect_one())
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start.piece(blockIdx.x)),
                   "n"(HeadStart::kPieceBytes));
  }
  __syncwarp();
}

HW_DEVICE void prefetch_map(const RaggedMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.map));
}

HW_DEVICE void prefetch_maps(const ForwardParams& params) {
  prefetch_map(params.q);
  if (params.gathers) return;
  prefetch_map(params.k);
  prefetch_map(params.v);
}

}  // namespace headwater::attention::cuda::hopper
