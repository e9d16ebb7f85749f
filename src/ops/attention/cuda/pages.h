// Cache::slot() in a few 32-bit instructions, for the loops that look up every key. A bad entry is clamped
// too, but to the last page.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cuda/divisor.h"
#include "ops/attention/extent.h"

namespace headwater::attention::cuda {

class Pages {
 public:
  Pages() = default;

  static bool can_index(const Cache& cache) {
    constexpr std::int64_t kMost = std::numeric_limits<int>::max() / 2;
    const std::int64_t step = cache.page_table.stride[1];
    return !cache.page_table || (cache.page_count <= kMost && -kMost <= step && step <= kMost);
  }

  // Absent if the cache has no page table, or no capacity.
  explicit Pages(const Cache& cache) {
    const View& table = cache.page_table;
    if (!table || cache.capacity == 0) return;
    const int words = size_of(table.dtype) / 4;
    table_ = static_cast<const std::uint32_t*>(table.data);
    row_step_ = table.stride[0] * words;
    entry_step_ = static_cast<int>(table.stride[1] * words);
    last_page_ = static_cast<std::uint32_t>(cache.page_count - 1);
    size_ = Divisor(cache.page_size);
  }

  HW_HOST_DEVICE explicit operator bool() const { return table_ != nullptr; }

  HW_HOST_DEVICE const std::uint32_t* row(std::int64_t index) const { return table_ + index * row_step_; }

  // The low word of the position's entry. It is apart from page(), so that nothing need wait for the load.
  HW_HOST_DEVICE std::uint32_t entry(const std::uint32_t* row, std::uint32_t position) const {
    return row[std::int64_t{static_cast<int>(size_.quotient(position))} * entry_step_];
  }

  HW_HOST_DEVICE std::uint32_t page(std::uint32_t entry) const { return std::min(entry, last_page_); }
  HW_HOST_DEVICE std::uint32_t token(std::uint32_t position) const { return size_.remainder(position); }

 private:
  using Divisor = headwater::cuda::Divisor;

  const std::uint32_t* table_ = nullptr;
  std::int64_t row_step_ = 0;
  int entry_step_ = 0;
  std::uint32_t last_page_ = 0;
  Divisor size_{1};
};

}  // namespace headwater::attention::cuda
