// Attention of a few queries over many keys, which is bound by reading them once. For each step of keys,
//
//   S = Q K^T        P = exp(scores(S) - peak)        O += P V
//
// where Q's 16 rows are a tile's queries with all the heads of one group. Warps work alone, and there is no
// barrier in a block. Each takes one key head along its team's stretch (schedule.h), and streams the keys and
// values through a ring of its own.
#include <algorithm>
#include <cstdint>

#include "cuda/launch.h"
#include "cuda/overlap.cuh"
#include "ops/attention/cuda/decode/config.h"
#include "ops/attention/cuda/decode/loader.cuh"
#include "ops/attention/cuda/decode/rows.cuh"

namespace headwater::attention::cuda::decode {
namespace {

template <typename C>
union WarpMemory {
  Stage<C> ring[C::kStages];
  Outbox<C::kValueWidth> outbox;
};

// It waits in shared memory during a task, since the widest heads leave no registers for it.
struct Progress {
  Walk walk;
  Task task;
};

template <typename C>
struct BlockMemory {
  WarpMemory<C> warps[C::kWarps];
  Progress progress[C::kWarps];
};

// The sum up to and including the lane's own.
HW_DEVICE std::int64_t running_length(std::int64_t length) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const std::int64_t earlier = __shfl_up_sync(kAllLanes, length, distance);
    if (lane_id() >= distance) length += earlier;
  }
  return length;
}

// The lanes measure a run of sequences each, and the search goes on in the run where the stretch begins.
HW_DEVICE Walk find_stretch(const Problem& problem, const Schedule& schedule, int team) {
  const int lane = lane_id();
  Walk walk;
  std::int64_t count = problem.sequence_count();
  do {
    const std::int64_t run = ceil_div<std::int64_t>(count, kWarpSize);
    std::int64_t own = 0;
#pragma unroll 1
    for (std::int64_t i = lane * run; i < std::min((lane + 1) * run, count); ++i)
      own += schedule.load(problem.extent(walk.sequence + i)).length();
    const std::int64_t end = walk.origin + running_length(own);

    if (walk.stretch == 0) {
      walk.stretch = schedule.stretch(__shfl_sync(kAllLanes, end, kWarpSize - 1));
      walk.position = team * walk.stretch;
      walk.end = walk.position + walk.stretch;
    }
    const int passed = __popc(__ballot_sync(kAllLanes, end <= walk.position));
    if (passed == kWarpSize) return {};
    walk.sequence += passed * run;
    walk.origin = __shfl_sync(kAllLanes, end - own, passed);
    count = std::min(run, count - passed * run);
  } while (count > 2);  // the walk passes over one sequence as quickly
  return walk;
}

// A tile's queries, and what they have gathered so far.
template <typename T, typename C>
struct Attention {
  static constexpr int kKeyFragments = C::kKeyWidth / kFragmentSize;
  static constexpr int kValueFragments = C::kValueWidth / kFragmentSize;
  static constexpr int kScoreFragments = C::kStepKeys / kFragmentSize;

  Band band;
  Interval unmasked;
  PerRow slopes;
  Left queries[kKeyFragments];
  Fragment output[kValueFragments];
  Softmax softmax;

  HW_DEVICE Attention(const Problem& problem, const Task& task, int key_head) {
    const Row upper = Row::of(problem, task, key_head, Fragment::row(0));
    const Row lower = Row::of(problem, task, key_head, Fragment::row(2));
    band = Band::of_queries(task.extent, task.queries.begin + upper.query, task.queries.begin + lower.query);
    unmasked = task.extent.keys_seen_by_all(task.queries);
    slopes = {
        {load_slope(problem, task.sequence, upper.head), load_slope(problem, task.sequence, lower.head)}};
  }

  HW_DEVICE void load_queries(const WideTile<C::kStepKeys, C::kKeyWidth>& tile) {
#pragma unroll
    for (int c = 0; c < C::kKeyWidth; c += kFragmentSize)
      queries[c / kFragmentSize] = load<Left>(tile.panels[c / kPanelWidth], 0, c % kPanelWidth);
  }

  HW_DEVICE void take_step(const Stage<C>& stage, const Scoring& scoring, int first_key) {
    Fragment scores[kScoreFragments];
#pragma unroll
    for (int c = 0; c < C::kKeyWidth; c += kFragmentSize) {
#pragma unroll
      for (int n = 0; n < kScoreFragments; ++n) {
        multiply<T>(scores[n], queries[c / kFragmentSize],
                    load<Right>(stage.k.panels[c / kPanelWidth], n * kFragmentSize, c % kPanelWidth));
      }
    }
    scoring.finish(scores, band, slopes, first_key);
    if (!unmasked.contains({first_key, first_key + C::kStepKeys})) apply_mask(scores, band, first_key);

    softmax.absorb_beside(output, scores, scoring.unit);
#pragma unroll
    for (int n = 0; n < kScoreFragments; ++n) {
      const Left weights = narrow<T>(scores[n]);
#pragma unroll
      for (int c = 0; c < C::kValueWidth; c += kFragmentSize) {
        multiply<T>(
            output[c / kFragmentSize], weights,
            load_transposed<Right>(stage.v.panels[c / kPanelWidth], n * kFragmentSize, c % kPanelWidth));
      }
    }
  }
};

template <int kRows, int kColumns>
HW_DEVICE void fetch_queries(WideTile<kRows, kColumns>& tile, const Problem& problem, const Task& task,
                             int key_head) {
  const Row own = Row::of(problem, task, key_head, lane_id());
  const Slot token = own.token(task);
  gather(tile, problem.q.at<const std::uint16_t>(token.batch, token.token, own.head),
         Row::count(problem, task), problem.key_dim,
         [](uint4* to, const void* from, bool valid) { copy_async(to, from, valid); });
  commit_copies();
}

// Until the oldest stage has arrived for the whole warp.
template <typename C>
HW_DEVICE void wait_for_stage() {
  wait_for_copy_groups<C::kStages - 1>();
  __syncwarp();
}

// The queries pass through the ring as the step before the first.
template <typename T, typename C>
HW_DEVICE void attend(const Job& job, const Scoring& scoring, const Task& task, int key_head,
                      WarpMemory<C>& memory) {
  int stage = C::kStages - 1;
  KeyLoader<C> loader(job, task, key_head);
  fetch_queries(memory.ring[stage].k, job.problem, task, key_head);
#pragma unroll 1
  for (int ahead = 0; ahead < stage; ++ahead) loader.fetch(memory.ring[ahead]);

  Attention<T, C> attention(job.problem, task, key_head);
  wait_for_stage<C>();
  attention.load_queries(memory.ring[stage].k);

#pragma unroll 1
  for (int key = task.keys.begin; key < task.keys.end; key += C::kStepKeys) {
    __syncwarp();  // every lane has read the stage that is refilled
    loader.fetch(memory.ring[stage]);
    stage = stage == C::kStages - 1 ? 0 : stage + 1;
    wait_for_stage<C>();
    attention.take_step(memory.ring[stage], scoring, key);
  }

  __syncwarp();  // the outbox overlays the ring, whose remaining groups are empty
  memory.outbox.put(attention.output, attention.softmax.totals(scoring.unit));
}

template <typename T, typename C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ Job job, const Scoring scoring, bool result_quads) {
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_id();
  const int number = static_cast<int>(blockIdx.x) * C::kWarps + warp;
  const int key_head = number % job.problem.key_heads;
  WarpMemory<C>& memory = shared_memory<BlockMemory<C>>().warps[warp];
  Progress& saved = shared_memory<BlockMemory<C>>().progress[warp];

  Walk walk = find_stretch(job.problem, job.schedule, number / job.problem.key_heads);
  for (Task task; walk.advance(job.problem, job.schedule, task);) {
    if (lane_id() == 0) saved = {walk, task};
    attend<T>(job, scoring, task, key_head, memory);
    __syncwarp();
    memory.outbox.send(job, saved.task, key_head, result_quads);
    walk = saved.walk;
    __syncwarp();  // the next task overwrites both
  }
}

}  // namespace

// Spare warps in the last block count as further teams, whose stretches lie past the line's end.
void launch_kernel(const Job& job, cudaStream_t stream) {
  const Problem& problem = job.problem;
  with_config(problem.key_dim, problem.value_dim, [&]<typename C>(C /*config*/) {
    static_assert(sizeof(BlockMemory<C>) <= kPortableSharedBytes);
    launch(problem.q.dtype == DType::kBFloat16 ? decode_kernel<bf16, C> : decode_kernel<fp16, C>,
           {.name = "attention's decode kernel",
            .blocks = ceil_div(job.schedule.teams * problem.key_heads, C::kWarps),
            .threads = C::kWarps * kWarpSize,
            .shared_bytes = sizeof(BlockMemory<C>),
            .stream = stream,
            .overlaps = true},
           job, Scoring(problem), has_quads(job.results.o, 3, problem.value_dim));
  });
}

}  // namespace headwater::attention::cuda::decode
