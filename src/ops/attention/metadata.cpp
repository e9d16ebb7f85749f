// Each step checks some indices, and points a copy of the problem at their values on the host. So the next
// can ask that copy where a sequence lies, just as the kernels will.
#include "ops/attention/metadata.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/indices.h"

namespace headwater::attention {
namespace {

void check_side(IndexChecker& indices, const char* offsets_name, const char* used_name, Side& side) {
  Sequences& sequences = side.sequences;
  sequences.cu_seqlens =
      indices.offsets(offsets_name, sequences.cu_seqlens, sequences.count, sequences.tokens);
  side.used = indices.fetch(side.used, sequences.count);
  for (std::int64_t n = 0; side.used && n < sequences.count; ++n) {
    indices.require(used_name, side.used, {0, sequences.span(n).length, "the length of its sequence"}, n);
  }
}

void check_positions(const Checker& check, IndexChecker& indices, Problem& problem) {
  Cache& cache = problem.cache;
  const std::int64_t count = problem.sequence_count();
  for (View* view : {&cache.lengths, &cache.rows, &cache.starts}) *view = indices.fetch(*view, count);

  for (std::int64_t n = 0; n < count; ++n) {
    const std::int64_t fresh = problem.keys.span(n).length;
    if (fresh > cache.capacity) {
      check.refuse("k", "has " + std::to_string(fresh) + " tokens in sequence " + std::to_string(n),
                   "at most the cache's capacity of " + std::to_string(cache.capacity));
    }
    const std::int64_t length = indices.require(
        "cache.lengths", cache.lengths, {0, cache.capacity - fresh, "the capacity less the new tokens"}, n);
    if (cache.rows)
      indices.require("cache.rows", cache.rows, {0, cache.row_count - 1, "a row of the cache"}, n);
    if (cache.starts) {
      indices.require("cache.starts", cache.starts, {0, length + fresh, "the end of its sequence"}, n);
    }
  }
}

void check_pages(IndexChecker& indices, const Problem& problem) {
  const Cache& cache = problem.cache;
  const View table = indices.fetch(cache.page_table, cache.row_count, cache.capacity / cache.page_size);
  const auto check_span = [&](const Span& span) {
    if (span.length == 0) return;
    const std::int64_t last = (span.begin + span.length - 1) / cache.page_size;
    for (std::int64_t page = span.begin / cache.page_size; page <= last; ++page) {
      indices.require("cache.page_table", table, {0, cache.page_count - 1, "a page of the cache"}, span.batch,
                      page);
    }
  };
  for (std::int64_t n = 0; n < problem.sequence_count(); ++n) {
    const Extent extent = problem.extent(n);
    if (extent.query_count() > 0) check_span(extent.keys);
    check_span(cache.appended(n, problem.keys.span(n).length));
  }
}

void check_rotary_positions(const Checker& check, const Problem& problem, const Append& append) {
  for (std::int64_t n = 0; n < problem.sequence_count(); ++n) {
    const std::int64_t queries = problem.queries.span(n).length;
    const std::int64_t steps = std::max(append.advance_queries ? queries : std::min<std::int64_t>(queries, 1),
                                        problem.keys.span(n).length);
    const std::int64_t needed = problem.cache.appended(n, 0).begin + steps;
    if (steps > 0 && needed > append.positions) {
      check.refuse("rotary.cos", "has " + std::to_string(append.positions) + " positions",
                   "at least " + std::to_string(needed) + ", for sequence " + std::to_string(n));
    }
  }
}

}  // namespace

void check_metadata(const Checker& check, const AttentionOptions& options, const Problem& problem,
                    const Append& append, const Execution& execution) {
  IndexChecker indices(check, execution);
  if (!indices.enabled()) return;

  Problem host = problem;
  check_side(indices, "cu_seqlens", "used_lengths", host.queries);
  check_side(indices, options.cu_seqlens_k ? "cu_seqlens_k" : "cu_seqlens",
             options.used_lengths_k ? "used_lengths_k" : "used_lengths", host.keys);
  if (!problem.cache) return;
  check_positions(check, indices, host);
  if (problem.cache.page_table) check_pages(indices, host);
  if (append.cos) check_rotary_positions(check, host, append);
}

}  // namespace headwater::attention
