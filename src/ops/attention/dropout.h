// The dropout mask, which is a function of position alone.
//
// Each weight gets 16 random bits, and is dropped if they are below the threshold. One run of Philox-4x32-7
// (Salmon et al., 2011) gives the bits of eight weights: those of a 16 x 16 block that one GPU lane holds.
#pragma once

#include <array>
#include <cstdint>

#include "core/view.h"

namespace headwater::attention {

inline constexpr int kDropoutBlock = 16;
inline constexpr std::uint32_t kDropoutLevels = 1U << 16;

struct DropoutParams {
  View state;                   // int64 seed and offset along axis 0
  std::uint32_t threshold = 0;  // below kDropoutLevels; 0 for no dropout
  float gain = 1.0F;            // of the weights that are kept: kDropoutLevels / (kDropoutLevels - threshold)

  HW_HOST_DEVICE explicit operator bool() const { return threshold != 0; }
};

// The random bits of one head of one sequence.
class DropoutBits {
 public:
  DropoutBits() = default;

  // `stream` is sequence * heads + head.
  HW_HOST_DEVICE DropoutBits(const DropoutParams& dropout, std::int64_t stream)
      : stream_(static_cast<std::uint32_t>(stream)) {
    const auto seed = *dropout.state.at<const std::uint64_t>(0, 0, 0);
    const auto offset = *dropout.state.at<const std::uint64_t>(1, 0, 0);
    offset_ = static_cast<std::uint32_t>(offset);
    key_ = {static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>((seed ^ offset) >> 32)};
  }

  // For the block that starts at these multiples of 16. With r = lane / 4 and c = 2 (lane % 4), word w is for
  // query r + 8 (w % 2), its low half for key c + 8 (w / 2), and its high half for the next.
  HW_HOST_DEVICE std::array<std::uint32_t, 4> draw(int query, int key, int lane) const {
    std::array<std::uint32_t, 4> x = {static_cast<std::uint32_t>(2 * key + lane),
                                      static_cast<std::uint32_t>(query), stream_, offset_};
    for (std::uint32_t round = 0; round < kRounds; ++round) {
      const std::uint64_t a = std::uint64_t{x[0]} * kMultiplier0;
      const std::uint64_t b = std::uint64_t{x[2]} * kMultiplier1;
      x = {static_cast<std::uint32_t>(b >> 32) ^ x[1] ^ (key_[0] + round * kKeyStep0),
           static_cast<std::uint32_t>(b),
           static_cast<std::uint32_t>(a >> 32) ^ x[3] ^ (key_[1] + round * kKeyStep1),
           static_cast<std::uint32_t>(a)};
    }
    return x;
  }

  // The 16 bits of one weight.
  HW_HOST_DEVICE std::uint32_t at(int query, int key) const {
    const int row = query % kDropoutBlock;
    const int column = key % kDropoutBlock;
    const auto x = draw(query - row, key - column, row % 8 * 4 + column % 8 / 2);
    const std::uint32_t word = column < 8 ? (row < 8 ? x[0] : x[1]) : (row < 8 ? x[2] : x[3]);
    return word >> column % 2 * 16 & 0xffffU;
  }

 private:
  static constexpr std::uint32_t kRounds = 7;
  static constexpr std::uint32_t kMultiplier0 = 0xD2511F53U;
  static constexpr std::uint32_t kMultiplier1 = 0xCD9E8D57U;
  static constexpr std::uint32_t kKeyStep0 = 0x9E3779B9U;
  static constexpr std::uint32_t kKeyStep1 = 0xBB67AE85U;

  std::array<std::uint32_t, 2> key_{};
  std::uint32_t stream_ = 0;
  std::uint32_t offset_ = 0;
};

}  // namespace headwater::attention
