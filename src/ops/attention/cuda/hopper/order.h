// The order in which tiles are taken up.
//
// A tile is one block of a sequence's tokens in one lane, which stands for some heads and a split. The lanes
// are cut into sections, which run one after another. Within a section the costliest blocks come first, so
// the kernel ends on the cheapest. A gang of neighbouring blocks of one lane starts together.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/sequences.h"

namespace headwater::attention::cuda::hopper {

struct Place {
  int sequence = 0;
  int lane = 0;
  int first = -1;  // token of the block, which may lie past the sequence's end; negative for no tile
};

struct Order {
  int block = 0;    // tokens
  int lanes = 0;    // of each sequence
  int section = 0;  // lanes
  int gang = 1;     // blocks
  bool last_block_first = true;
  int closing = 0;  // lanes of a dense batch that come last, as a section without gangs

  HW_HOST_DEVICE std::int64_t tile_count(const Sequences& sequences) const {
    return sequences.block_capacity(block) * lanes;
  }

  // Counts from the tile that is taken up last, so that the smaller section comes first. There are fewer than
  // 2^31 tiles.
  HW_HOST_DEVICE Place place(const Sequences& sequences, unsigned from_last) const {
    if (!sequences.packed()) {
      const auto blocks = ceil_div<unsigned>(sequences.tokens, block);
      const bool closes = from_last < closing * blocks;
      const unsigned skipped = closes ? 0 : closing;
      Place place = within(from_last - skipped * blocks, blocks,
                           closes ? closing : lanes * sequences.count - closing, closes ? 1 : gang);
      place.lane += static_cast<int>(skipped);
      return {place.lane / lanes, place.lane % lanes, place.first};
    }
    const auto first_block = [&](int sequence) {
      return static_cast<unsigned>(sequences.boundary(sequence)) / block + sequence;
    };
    int low = 0;
    for (int high = static_cast<int>(sequences.count); high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_block(middle) * lanes <= from_last ? low : high) = middle;
    }
    const unsigned begin = first_block(low);
    const unsigned end = first_block(low + 1);
    if (from_last < begin * lanes || from_last >= end * lanes) return {};
    const Place place = within(from_last - begin * lanes, end - begin, lanes, gang);
    return {low, place.lane, place.first};
  }

 private:
  HW_HOST_DEVICE Place within(unsigned number, unsigned blocks, unsigned all_lanes, unsigned together) const {
    const unsigned widest = std::min<unsigned>(section, all_lanes);
    const unsigned first_lane = number / (widest * blocks) * widest;
    const unsigned width = std::min(widest, all_lanes - first_lane);
    const unsigned rest = number - first_lane * blocks;
    const unsigned first_index = rest / (width * together) * together;
    const unsigned height = std::min(together, blocks - first_index);
    const unsigned inside = rest - first_index * width;
    const unsigned rank = first_index + inside % height;
    const unsigned index = last_block_first ? rank : blocks - 1 - rank;
    return {0, static_cast<int>(first_lane + inside / height), static_cast<int>(index * block)};
  }
};

// Tiles that are taken up together. A bundle has one ticket from each of some waves over the teams, which go
// back and forth to even out costs.
struct Bundles {
  unsigned teams = 0;  // that the GPU holds at once; each is a block, or a pair of them
  int size = 1;

  // Those of the last bundles may lie past the last tile.
  HW_HOST_DEVICE unsigned ticket(unsigned bundle, unsigned member) const {
    const unsigned wave = bundle / teams * size + member;
    return wave * teams + (member % 2 == 0 ? bundle % teams : teams - 1 - bundle % teams);
  }

  unsigned count(unsigned tiles) const {
    const unsigned round = teams * size;
    return tiles / round * teams + std::min(tiles % round, teams);
  }
};

}  // namespace headwater::attention::cuda::hopper
