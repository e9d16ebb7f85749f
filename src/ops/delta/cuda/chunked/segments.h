// When to cut sequences into segments that are scanned side by side. It depends on shapes alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/delta/cuda/chunked/params.h"

namespace headwater::delta::cuda::chunked {

// For a problem with tokens: a multiple of kBlock, or 0 to scan sequences whole. Segments cost two to three
// times the work, so they pay only where most multiprocessors would idle.
inline int choose_segment(const Problem& problem, int multiprocessors) {
  // Rough times on an H100, in units of one token of a scan.
  constexpr double kWholeToken = 0.8;  // with few heads, an uncut scan spreads its values over more blocks
  constexpr double kLaunches = 250.0;
  constexpr double kLink = 25.0;
  constexpr double kGatheredChannel = 1e-5;  // of one token and head
  constexpr std::int64_t kMostSegments = 64;

  const Sequences& sequences = problem.sequences;
  const int groups = most_groups(problem.rule, problem.key_dim);
  const int value_panels = ceil_div(problem.value_dim, kPanel);
  const int slices = ceil_div(value_panels, groups);
  const bool direct = summary_of(problem) == Summary::kDirect;
  const int summary_slices = ceil_div(count_panels(problem) + (direct ? value_panels : 0), groups);

  // One wave of the second scan. Each packed sequence but one may add a short segment.
  const std::int64_t room = multiprocessors / (problem.value_heads * slices);
  const std::int64_t per_row =
      std::min(sequences.packed() ? room - sequences.count + 1 : room / sequences.count, kMostSegments);
  if (per_row < 2) return 0;
  const std::int64_t segment = ceil_div(sequences.tokens, per_row * kBlock) * kBlock;

  const double length =
      static_cast<double>(sequences.batch * sequences.tokens) / static_cast<double>(sequences.count);
  const auto summary_waves = ceil_div<std::int64_t>(
      sequences.block_capacity(segment) * problem.value_heads * summary_slices, multiprocessors);
  const auto channels = direct ? 0
                               : sequences.batch * sequences.tokens * problem.value_heads *
                                     (problem.key_dim + problem.value_dim);
  const double cut = static_cast<double>((summary_waves + 1) * segment) + kLaunches +
                     kGatheredChannel * static_cast<double>(channels) +
                     kLink * length / static_cast<double>(segment);
  return sequences.passes * cut < kWholeToken * length ? static_cast<int>(segment) : 0;
}

}  // namespace headwater::delta::cuda::chunked
