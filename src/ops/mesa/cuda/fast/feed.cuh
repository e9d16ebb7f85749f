// The warps of a state pass that make each chunk's a and b ready: see states.cuh.
#pragma once

#include "cuda/named_barrier.cuh"
#include "ops/mesa/cuda/fast/products.cuh"
#include "ops/mesa/cuda/fast/records.cuh"
#include "ops/mesa/cuda/fast/timeline.cuh"

namespace headwater::mesa::cuda::fast {

// A warp for each 16 rows of the matrix, and then one for each strip of a and of b.
template <int kCount>
inline constexpr int kScanThreads = (kCount + 2 * kStrips) * kWarpSize;

// Where the two roles meet. A whole block may only wait at one instruction, so the warps that hold the matrix
// meet each side's by itself, and one party waits while the other only arrives.
template <int kCount>
class Meeting {
 public:
  static HW_DEVICE void by_feed(int side) {
    arrive_at<kThreads>(kFed + side);
    sync_at<kThreads>(kTaken + side);
  }

  static HW_DEVICE void by_holder() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      sync_at<kThreads>(kFed + side);
      arrive_at<kThreads>(kTaken + side);
    }
  }

  static HW_DEVICE void of_holders() { sync_at<kCount * kWarpSize>(kHolders); }

 private:
  static constexpr int kThreads = (kCount + kStrips) * kWarpSize;
  static constexpr int kHolders = 1, kFed = 2, kTaken = 4;
};

template <int kCount>
struct ScanShared {
  static constexpr int kStages = 3;  // one chunk in use, one being converted, and one on its way
  static constexpr int kWidth = kCount * kFragmentSize;

  // The matrix on its way from or to the caller, and each warp's largest element.
  struct Passage {
    float matrix[kWidth][kWidth + 1];
    float largest[kCount];
  };

  union {
    RowTile<kCount> rows[kStages][2];  // a and b
    Passage passage;
  };
  TokenValues units[kStages][2];
  Timeline timelines[kStages];
};

// A block's matrix, and its chunks in the order in which it takes them.
template <bool kBackward>
struct Track {
  bool of_values = blockIdx.x % 2 == 1;
  int head, heads, sequence;
  Span tokens;
  std::int64_t first_block;
  int chunks;

  HW_DEVICE explicit Track(const Problem& problem)
      : head(static_cast<int>(blockIdx.x / 2 % problem.heads)),
        heads(problem.heads),
        sequence(static_cast<int>(blockIdx.x / 2 / problem.heads)),
        tokens(problem.sequences.span(sequence)),
        first_block(problem.sequences.first_block(sequence, kChunk)),
        chunks(static_cast<int>(ceil_div<std::int64_t>(tokens.length, kChunk))) {}

  HW_DEVICE int chunk_at(int step) const { return kBackward ? chunks - 1 - step : step; }
  HW_DEVICE std::int64_t number_at(int step) const { return (first_block + chunk_at(step)) * heads + head; }

  HW_DEVICE Span tokens_at(int step) const {
    const std::int64_t skipped = std::int64_t{chunk_at(step)} * kChunk;
    return {tokens.batch, tokens.begin + skipped, min(tokens.length - skipped, std::int64_t{kChunk})};
  }
};

// A warp fetches one strip of a or of b, two chunks ahead, and converts it to fp16 where it lies. x and y
// are fp16 already.
template <int kCount, bool kBackward>
class Feed {
  using Shared = ScanShared<kCount>;
  static constexpr int kStages = Shared::kStages;

 public:
  HW_DEVICE Feed(const Params& params, const Track<kBackward>& track, Shared& shared, int warp)
      : params_(params), problem_(params.problem), track_(track), shared_(shared), warp_(warp) {}

  HW_DEVICE void run() {
    Meeting<kCount>::by_feed(side());  // the initial state has left the rows' place
    fetch(0);
    fetch(1);
    for (int step = 0; step < track_.chunks; ++step) {
      wait_for_copy_groups<1>();
      if (!brings_solutions()) convert(step % kStages);
      publish_to_products();
      Meeting<kCount>::by_feed(side());  // this step's rows are whole, and the previous one's are used up
      fetch(step + 2);
    }
  }

 private:
  HW_DEVICE int side() const { return warp_ / kStrips; }  // 0 for a, 1 for b
  HW_DEVICE int strip() const { return warp_ % kStrips; }
  HW_DEVICE bool brings_values() const { return track_.of_values && side() == 1; }
  HW_DEVICE bool brings_solutions() const { return kBackward && !brings_values(); }
  HW_DEVICE StripOf<kCount> own(int stage) const { return {shared_.rows[stage][side()], strip()}; }

  HW_DEVICE void fetch(int step) const {
    if (step < track_.chunks) {
      const int stage = step % kStages;
      const Solutions& solutions = side() == 0 ? params_.x : params_.y;
      const TokenView& keys = kBackward ? solutions.rows : params_.k;
      const TokenView& values = kBackward ? params_.d_o : params_.v;
      own(stage).fetch(window(brings_values() ? values : keys, track_.tokens_at(step), track_.head));
      if (side() == 0)
        shared_.timelines[stage].fetch(record<Timeline>(params_.timelines, track_.number_at(step)), strip());
      if (brings_solutions())
        fetch_values(shared_.units[stage][side()],
                     record<Notes>(solutions.notes, track_.number_at(step)).units, strip());
    }
    commit_copies();
  }

  HW_DEVICE void convert(int stage) const {
    Rows<kCount> rows = own(stage).convert(problem_.q.dtype);
    if (!kBackward && !brings_values() && problem_.qk_l2norm) rows.normalise();
    own(stage).put(rows.x);
    put_values(shared_.units[stage][side()], strip(), rows.unit);
  }

  const Params& params_;
  const Problem& problem_;
  const Track<kBackward>& track_;
  Shared& shared_;
  int warp_;
};

}  // namespace headwater::mesa::cuda::fast
