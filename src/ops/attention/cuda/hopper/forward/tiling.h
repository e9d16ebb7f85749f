// How a call is cut into tiles of some rows, for either forward kernel.
#pragma once

#include <cstdint>

#include "ops/attention/cuda/hopper/forward/params.h"

namespace headwater::attention::cuda::hopper {

// Tiles with more keys than this differ enough in cost for their order to matter.
inline constexpr int kMostShortKeys = 640;

// A cache counts as full.
std::int64_t mean_keys(const Problem& problem);

// Whether the sequences may differ in length.
bool is_ragged(const Problem& problem);

// Whether some step might not consist of whole boxes of pages.
bool must_gather(const Problem& problem);

// Whether a call has none of the options that take much code: dropout, softcap, ALiBi and pages. Kernels
// without that code fit the 64 KB that a launch prefetches. Whatever lies beyond comes from memory line by
// line, behind the operands, which costs several microseconds.
bool is_plain(const Problem& problem);

// The most keys that this many neighbouring queries can see, by the mask alone.
std::int64_t reach(const Problem& problem, int queries);

class Tiling {
 public:
  Tiling(const Problem& problem, int rows);

  bool packs_heads() const { return heads_ > 1; }

  // These go by the mean lengths, and come before any split.
  std::int64_t blocks() const;  // of a sequence's queries
  std::int64_t tiles() const;
  std::int64_t keys_in_reach() const;  // of a tile, at most

  // All but the claiming of tiles.
  ForwardParams params(const Partials& results, int step_keys, bool paired = false) const;

 private:
  bool ends_unevenly() const;
  int choose_section() const;

  const Problem& problem_;
  int heads_;  // in a tile
  int tokens_;
};

}  // namespace headwater::attention::cuda::hopper
