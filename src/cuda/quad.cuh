// Between a fragment's pairs of columns and the 16-byte pieces in which rows move to and from memory.
#pragma once

#include <cstdint>

#include "cuda/scalar.cuh"

namespace headwater::cuda {

// Among the four lanes that share a row, word w of lane l becomes word l of lane w.
HW_DEVICE uint4 transpose_quad(uint4 words) {
  const auto exchange = [](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool upper = (lane_id() & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

}  // namespace headwater::cuda
