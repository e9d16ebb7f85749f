// RWKV-7's form of a and b. The scans and the gradient kernel must round b alike, so both take it from here.
#pragma once

#include "cuda/fragment.cuh"

namespace headwater::delta::cuda::chunked {

using namespace headwater::cuda;

template <typename T>
struct KeyRate {
  Matrices key, rate;

  // -key
  HW_DEVICE Left a() const {
    constexpr std::uint32_t kSigns = 0x80008000U;
    return {{{key.x[0] ^ kSigns, key.x[1] ^ kSigns, key.x[2] ^ kSigns, key.x[3] ^ kSigns}}};
  }

  // key * rate
  HW_DEVICE Left b() const {
    const auto at = [&](int i) { return multiply_pairs<T>(key.x[i], rate.x[i]); };
    return {{{at(0), at(1), at(2), at(3)}}};
  }
};

}  // namespace headwater::delta::cuda::chunked
