// Copies by Hopper's copy engine. One thread starts each; what lies outside the tensor arrives as zeros.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/tensor_map.h"
#include "cuda/tile.cuh"

namespace headwater::cuda {

inline constexpr int kBoxBytes = kBoxTokens * kBoxRowBytes;

// The first element of a box.
struct Corner {
  int batch, token, head, column;
};

// True in one lane of the warp. Unlike lane_id() == 0, it lets the compiler keep addresses in uniform
// registers.
HW_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Makes the barrier's round also wait for this many bytes. It comes before the thread's own arrival.
HW_DEVICE void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

HW_DEVICE void expect_boxes(Barrier& barrier, int boxes) { expect_bytes(barrier, boxes * kBoxBytes); }

// Both addresses and the size are multiples of 16.
HW_DEVICE void fetch_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// `to` is a tile with rows of 128 bytes, aligned to 1024.
HW_DEVICE void fetch_box(void* to, const CUtensorMap& map, const Corner& at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

// Where a box of `count` tokens ends along the map's second axis of time.
HW_DEVICE unsigned ragged_end(const RaggedMap& map, const Corner& at, int count) {
  return at.batch * map.batch_step + static_cast<unsigned>(at.token + count) * map.token_step;
}

// Fetches the first `count` tokens from the corner on, and zeros for the rest of the map's box, to the tile
// from `row` on, a multiple of 8. It expects its own bytes.
template <int kRows, int kColumns>
HW_DEVICE void fetch_tokens(WideTile<kRows, kColumns>& to, const RaggedMap& map, const Corner& at, int count,
                            Barrier& barrier, int row = 0) {
  const unsigned end = ragged_end(map, at, count);
  expect_bytes(barrier, WideTile<kRows, kColumns>::kPanels * map.tokens * map.heads * kBoxRowBytes);
#pragma unroll
  for (int panel = 0; panel < WideTile<kRows, kColumns>::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(&to.panels[panel]) +
                                                        row * kBoxRowBytes),
        "l"(&map.map), "r"(at.column + panel * kPanelWidth), "r"(at.head), "r"(kRaggedRows - count), "r"(end),
        "n"(kRaggedRows), "r"(shared_address(&barrier))
        : "memory");
  }
}

// Asks for the same tokens to be brought into L2.
template <int kColumns>
HW_DEVICE void prefetch_tokens(const RaggedMap& map, const Corner& at, int count) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelWidth) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map.map),
                 "r"(at.column + column), "r"(at.head), "r"(kRaggedRows - count),
                 "r"(ragged_end(map, at, count)), "n"(kRaggedRows));
  }
}

}  // namespace headwater::cuda
