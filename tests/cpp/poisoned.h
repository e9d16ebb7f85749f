// Aligned memory that reads as NaN until it is written.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "headwater/tensor.h"

namespace headwater::testing {

class Poisoned {
 public:
  explicit Poisoned(std::size_t bytes) : lines_(bytes / sizeof(Line) + 1), bytes_(bytes) {
    for (Line& line : lines_) std::ranges::fill(line.values, NAN);
  }

  Buffer buffer() { return {lines_.data(), bytes_}; }

 private:
  struct alignas(kBufferAlignment) Line {
    float values[kBufferAlignment / sizeof(float)];
  };

  std::vector<Line> lines_;
  std::size_t bytes_;
};

}  // namespace headwater::testing
