// The index arithmetic of the attention kernels that runs on the host too.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <tuple>
#include <vector>

#include "ops/attention/cuda/hopper/forward/head_start.h"
#include "ops/attention/cuda/hopper/order.h"
#include "ops/attention/cuda/pages.h"

namespace headwater::attention::cuda {
namespace {

using hopper::HeadStart;
using hopper::Order;
using hopper::Place;

// When each tile that holds tokens is taken up, by sequence, lane and first token.
std::map<std::tuple<int, int, int>, int> take_up(const Order& order, const Sequences& sequences) {
  std::map<std::tuple<int, int, int>, int> times;
  const auto count = static_cast<int>(order.tile_count(sequences));
  for (int ticket = 0; ticket < count; ++ticket) {
    const Place place = order.place(sequences, count - 1 - ticket);
    if (place.first < 0 || place.first >= sequences.span(place.sequence).length) continue;
    EXPECT_TRUE(times.insert({{place.sequence, place.lane, place.first}, ticket}).second);
  }
  return times;
}

// The deterministic backward pass would deadlock if a lane's blocks were out of order.
void expect_each_tile_once_in_order(const Order& order, const Sequences& sequences) {
  const auto times = take_up(order, sequences);
  std::size_t tiles = 0;
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    for (int lane = 0; lane < order.lanes; ++lane) {
      for (int first = 0; first < sequences.span(sequence).length; first += order.block, ++tiles) {
        const int time = times.at({sequence, lane, first});
        if (first == 0) continue;
        EXPECT_EQ(time < times.at({sequence, lane, first - order.block}), order.last_block_first);
      }
    }
  }
  EXPECT_EQ(times.size(), tiles);
}

TEST(Bundles, HoldEachTicketOnceAndNoneIsEmpty) {
  for (const hopper::Bundles bundles : {hopper::Bundles{1, 1}, {5, 1}, {5, 2}, {4, 3}, {7, 6}}) {
    for (unsigned tiles = 1; tiles < 100; ++tiles) {
      std::vector<int> held(tiles);
      for (unsigned bundle = 0; bundle < bundles.count(tiles); ++bundle) {
        EXPECT_LT(bundles.ticket(bundle, 0), tiles);
        for (int member = 0; member < bundles.size; ++member) {
          if (const unsigned ticket = bundles.ticket(bundle, member); ticket < tiles) ++held[ticket];
        }
      }
      EXPECT_EQ(held, std::vector<int>(tiles, 1));
    }
  }
}

TEST(Order, TakesUpEachTileOnceAndALanesBlocksInOrder) {
  std::vector<std::int32_t> offsets = {70, 70, 71, 500, 500, 628, 1900, 1900};
  const Sequences packed{1, 2000, 7, {offsets.data(), DType::kInt32, {1}}};
  for (const Sequences& sequences : {Sequences{3, 1000, 3}, Sequences{2, 1, 2}, packed}) {
    for (const int section : {1, 2, 5, 1 << 30}) {
      for (const int gang : {1, 3, 8}) {
        for (const bool last_first : {false, true}) {
          for (const int closing : {0, 3, 10})
            expect_each_tile_once_in_order({48, 5, section, gang, last_first, closing}, sequences);
        }
      }
    }
  }
}

TEST(Order, StaysInRangeOnOffsetsThatFall) {
  std::vector<std::int32_t> offsets = {900, -4, 5000, 300, 200};
  const Sequences sequences{1, 1000, 4, {offsets.data(), DType::kInt32, {1}}};
  const Order order{64, 3, 2};
  for (unsigned ticket = 0; ticket < order.tile_count(sequences); ++ticket) {
    const Place place = order.place(sequences, ticket);
    EXPECT_LT(place.sequence, sequences.count);
    EXPECT_LT(place.lane, order.lanes);
  }
}

TEST(Pages, DivideExactlyUpToTheLongestRow) {
  std::uint32_t entry = 0;
  for (const int size : {1, 2, 3, 7, 16, 17, 255, 256, 1000, 65537, kMaxTokens - 1, kMaxTokens}) {
    const Pages pages(
        {.page_table = {&entry, DType::kInt32}, .page_count = 1, .page_size = size, .capacity = kMaxTokens});
    const int last = (kMaxTokens - 1) / size * size;
    for (const int position :
         {0, size - 1, std::min(size, last), std::max(last - 1, 0), last, kMaxTokens - 1})
      EXPECT_EQ(pages.token(position), position % size) << position << " in pages of " << size;
  }
}

TEST(HeadStart, KeepsToTheEndOfATensorWithoutWideGaps) {
  std::vector<std::byte> memory(std::size_t{4} << 20);
  const auto start = [&](std::int64_t batch, std::int64_t of_batch, std::int64_t of_token,
                         std::int64_t of_head) {
    return HeadStart::of({memory.data(), DType::kBFloat16, {of_batch, of_token, of_head, 1}}, {batch, 100}, 4,
                         64);
  };
  const HeadStart compact = start(3, 25600, 256, 64);
  EXPECT_EQ(compact.pieces, 9U);
  EXPECT_EQ(compact.piece(0) + HeadStart::kPieceBytes, &memory[153600]);
  EXPECT_EQ(compact.piece(8), &memory[6144]);
  EXPECT_EQ(start(3, 25600, 64, 6400).end, compact.end);  // by head, and then by token
  EXPECT_EQ(start(3, 76800, 768, 64).pieces, 28U);        // one of three
  EXPECT_EQ(start(3, 0, 256, 64).pieces, 3U);
  EXPECT_EQ(start(80, 25600, 256, 64).pieces, 128U);
  EXPECT_EQ(start(3, 51200, 256, 64).pieces, 0U);  // the first half of each batch row
  EXPECT_EQ(start(3, 102400, 1024, 64).pieces, 0U);
}

TEST(Pages, AgreeWithTheCacheAndClampBadEntries) {
  std::vector<std::int64_t> table(24);
  std::iota(table.rbegin(), table.rend(), 0);
  const Cache cache{
      .page_table = {table.data(), DType::kInt64, {1, 3}}, .page_count = 20, .page_size = 5, .capacity = 40};
  const Pages pages(cache);
  for (int row = 0; row < 3; ++row) {
    for (int position = 0; position < cache.capacity; ++position) {
      const Slot slot = cache.slot({row, 0, cache.capacity}, position);
      EXPECT_EQ(pages.page(pages.entry(pages.row(row), position)), slot.batch);
      EXPECT_EQ(pages.token(position), slot.token);
    }
  }
}

}  // namespace
}  // namespace headwater::attention::cuda
