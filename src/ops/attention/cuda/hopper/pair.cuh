// Two blocks that form a cluster, and so reach each other's shared memory.
#pragma once

#include <cstdint>

#include "cuda/tma.cuh"

namespace headwater::attention::cuda::hopper {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

HW_DEVICE int rank_in_pair() { return static_cast<int>(blockIdx.x % 2); }

// By all threads of both blocks: before the first access to the other's memory, and after the last.
HW_DEVICE void sync_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where the other block has the same object.
HW_DEVICE std::uint32_t twin_address(const void* own) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(1 - rank_in_pair()));
  return address;
}

// In a cluster an address also holds the block's rank, for which wgmma's descriptors have no room.
template <typename Layout>
HW_DEVICE const Layout& as_operands(const Layout& shared) {
  return *static_cast<const Layout*>(__cvta_shared_to_generic(shared_address(&shared) & 0xffffffU));
}

// fetch_tokens() for two blocks that ask for the same. Each fetches every other panel for both, so both must
// have room.
template <int kRows, int kColumns>
HW_DEVICE void fetch_tokens_as_pair(WideTile<kRows, kColumns>& to, const RaggedMap& map, const Corner& at,
                                    int count, Barrier& barrier) {
  constexpr std::uint16_t kBoth = 0b11;
  expect_bytes(barrier, sizeof to);
#pragma unroll
  for (int panel = 0; panel < WideTile<kRows, kColumns>::kPanels; ++panel) {
    if (panel % 2 != rank_in_pair()) continue;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(&to.panels[panel])),
        "l"(&map.map), "r"(at.column + panel * kPanelWidth), "r"(at.head), "r"(kRaggedRows - count),
        "r"(ragged_end(map, at, count)), "n"(kRaggedRows), "r"(shared_address(&barrier)), "h"(kBoth)
        : "memory");
  }
}

// Copies an object to the twin of `to`. The bytes count on the twin of the barrier.
template <typename Object>
HW_DEVICE void send_to_twin(const Object& from, Object& to, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          twin_address(&to)),
      "r"(shared_address(&from)), "n"(sizeof from), "r"(twin_address(&barrier))
      : "memory");
}

// Where one thread of each block waits for the other, and they swap a word.
// Two places alternate, since one thread may reach the next meeting before the other has left this one.
class Meetings {
 public:
  HW_DEVICE void init() {
    for (Barrier& arrived : arrived_) arrived.init_for_threads(1);
    count_ = 0;
  }

  HW_DEVICE unsigned meet(unsigned word = 0) {
    const unsigned number = count_++;
    Barrier& arrived = arrived_[number % 2];
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     twin_address(&words_[number % 2])),
                 "r"(word), "r"(twin_address(&arrived))
                 : "memory");
    expect_bytes(arrived, sizeof word);
    arrived.arrive();
    arrived.wait(static_cast<int>(number / 2));
    return words_[number % 2];
  }

 private:
  Barrier arrived_[2];
  unsigned words_[2];
  unsigned count_;
};

// The counter's next number, by a whole warp. The first block of a pair draws it for both.
template <bool kPaired>
HW_DEVICE unsigned draw_ticket(unsigned* counter, Meetings& drawers) {
  unsigned ticket = 0;
  if (lane_id() == 0) {
    if (!kPaired || rank_in_pair() == 0) ticket = atomicAdd(counter, 1U);
    if (kPaired) ticket += drawers.meet(ticket);
  }
  return __shfl_sync(kAllLanes, ticket, 0);
}

}  // namespace headwater::attention::cuda::hopper
