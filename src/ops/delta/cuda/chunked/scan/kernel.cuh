// The scan over a sequence in chunks of 16 tokens, forward or in reverse.
//
// A block takes one head of one sequence, or a slice of its values. One or two warpgroups hold the state and
// step through the chunks (state.cuh). The other warps take turns to load a chunk into a slot of a ring
// and prepare it, each alone. So the long latencies of a chunk overlap with those of its neighbours, and no
// barrier spans the block.
//
// A rule (kda.cuh, gated_delta.cuh, dplr.cuh) supplies what differs:
//
//   kPanels, kGroups, kWriters    its shape: panels of keys, warpgroups with state, and 1 or 2 writers
//   kOperands, kStrips, Factors   what a slot holds
//   kToEnd, kLow                  the strips of the writers once they are prepared, and of their remainders
//   kReaderLow                    that of the remainder of the error's reader; kStrips stands for none
//   kBoundByStep                  whether the step is the limit, and not the preparation
//   Table                         what the block knows of its head's gate
//   fetch(), prepare()            everything about a chunk that does not depend on the state
//   Step                          forward() and backward() over a prepared chunk, and if kCarries, carry()
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/launch.h"
#include "ops/delta/cuda/chunked/scan/loader.cuh"
#include "ops/delta/cuda/chunked/scan/state.cuh"

namespace headwater::delta::cuda::chunked {

// The shared memory that the driver takes for each block.
inline constexpr std::size_t kReservedBytes = 1024;

template <typename ScanRule, bool kOnHopper>
struct ScanConfig {
  using Rule = ScanRule;
  static constexpr bool kHopper = kOnHopper;
  using Loader = std::conditional_t<kHopper, TmaLoader<Rule>, LaneLoader<Rule>>;

  struct alignas(kHopper ? 1024 : 128) AlignedSlot : Slot<Rule> {};
  struct Common {
    typename Rule::Table table;
    Job job;
  };

  static constexpr int kBlocksAtOnce = Rule::kGroups == 1 && Rule::kPanels == 1 ? 2 : 1;
  static constexpr std::size_t kSharedBytes =
      kHopper ? (kHopperSharedBytes + kReservedBytes) / kBlocksAtOnce - kReservedBytes : kPortableSharedBytes;
  static constexpr int kRoom = (kSharedBytes - sizeof(Common)) / sizeof(AlignedSlot);  // in slots
  static constexpr int kPreparers = std::min((kHopper ? 4 : 2) * Rule::kGroups, kRoom);
  // With a spare slot, a preparer need not wait while the state steps through its last chunk.
  static constexpr int kSlots = std::min(kPreparers + (kHopper ? 1 : 0), kRoom);
  static constexpr int kStateWarps = Rule::kGroups * kWarpgroupWarps;
  // Registers move between whole warpgroups.
  static constexpr int kPreparerWarps =
      kHopper ? ceil_div(kPreparers, kWarpgroupWarps) * kWarpgroupWarps : kPreparers;
  static constexpr int kThreads = (kStateWarps + kPreparerWarps) * kWarpSize;

  // Only a block of 512 threads with a wide state needs to move registers to it. DPLR's preparers can spare
  // the fewest.
  static constexpr int kRegisters = 128;
  static constexpr int kMoved = kThreads < 512 || Rule::kPanels != 2 ? 0 : Rule::kWriters == 1 ? 24 : 16;
  static constexpr int kStateRegisters = kRegisters + kMoved;
  static constexpr int kPreparerRegisters = kRegisters - kMoved;

  struct Shared {
    AlignedSlot slots[kSlots];
    Common common;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

template <typename Config>
HW_DEVICE void hold_state(const ScanParams& params, const Job& job, typename Config::Shared& shared,
                          int warp) {
  using Step = typename Config::Rule::Step;
  State<typename Config::Rule, Config::kHopper> state(params, job, warp);
  const auto for_each_chunk = [&](auto take) {
    unsigned index = 0;
    int round = 0;
#pragma unroll 1
    for (int step = 0; step < job.chunks; ++step) {
      Slot<typename Config::Rule>& slot = shared.slots[index];
      slot.ready.wait(round);
      take(slot, job.chunk_at(step));
      slot.consumed.arrive();
      if (++index == Config::kSlots) index = 0, ++round;
    }
  };
  params.summary != Summary::kNone ? state.set_identity()
                                   : state.read(params.first_state, params.first_row(job.state));
  if (Config::kHopper && Step::kCarries && !params.has_queries()) {
    if constexpr (Step::kCarries)
      for_each_chunk([&](auto& slot, int chunk) { Step::carry(state, slot, chunk); });
  } else if (job.reverse) {
    for_each_chunk([&](auto& slot, int chunk) {
      if (chunk == job.chunks - 1 || chunk % kChunksPerBlock == kChunksPerBlock - 1)
        state.write_checkpoint(chunk);
      Step::backward(state, slot, chunk);
    });
  } else {
    for_each_chunk([&](auto& slot, int chunk) {
      if (chunk % kChunksPerBlock == 0) state.write_checkpoint(chunk);
      Step::forward(state, slot, chunk);
    });
  }
  state.write(params.last_state, params.last_row(job.state));
}

template <typename Config>
HW_DEVICE void prepare_chunks(const ScanParams& params, const typename Config::Loader& loader, const Job& job,
                              typename Config::Shared& shared, int preparer) {
  using Rule = typename Config::Rule;
#pragma unroll 1
  for (unsigned step = preparer; step < job.chunks; step += Config::kPreparers) {
    Slot<Rule>& slot = shared.slots[Config::kSlots == Config::kPreparers ? preparer : step % Config::kSlots];
    const int round = step / Config::kSlots;
    if (round > 0) slot.consumed.wait(round - 1);
    loader.start(slot, job, step);
    const auto scalars = Rule::fetch(params.problem, job, step);
    loader.finish(slot, job, step, round);
    Rule::prepare(slot, scalars, shared.common.table, params, job, step);
    publish_to_products();
    slot.ready.arrive();
  }
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads, Config::kBlocksAtOnce) void scan_kernel(
    const __grid_constant__ ScanParams params, const __grid_constant__ typename Config::Loader loader,
    int groups) {
  auto& shared = shared_memory<typename Config::Shared>();
  const Job found = find_job(params, groups);
  // An empty segment has no state, and an empty piece keeps its own in place.
  if (found.length == 0 && (params.segment != 0 || params.problem.sequences.passes > 1)) return;
  // The portable kernel has no registers to spare for the job, and reads it as needed.
  const Job& job = Config::kHopper ? found : shared.common.job;
  if (!Config::kHopper && threadIdx.x == 0) shared.common.job = found;
  shared.common.table.fill(params.problem, found.head, threadIdx.x, Config::kThreads);
  if (threadIdx.x < Config::kSlots) {
    shared.slots[threadIdx.x].loaded.init(1);
    shared.slots[threadIdx.x].ready.init(1);
    shared.slots[threadIdx.x].consumed.init(found.groups * kWarpgroupWarps);
  }
  __syncthreads();

  const int warp = warp_id();
  if (warp < Config::kStateWarps) {
    set_registers<Config::kRegisters, Config::kStateRegisters>();
    if (warp < job.groups * kWarpgroupWarps) hold_state<Config>(params, job, shared, warp);
  } else {
    set_registers<Config::kRegisters, Config::kPreparerRegisters>();
    const int preparer = warp - Config::kStateWarps;
    if (preparer < Config::kPreparers) prepare_chunks<Config>(params, loader, job, shared, preparer);
  }
}

template <typename Config>
void launch_for_config(const ScanParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const std::int64_t heads =
      problem.value_heads *
      (params.segment == 0 ? problem.sequences.count : problem.sequences.block_capacity(params.segment));
  const int panels = ceil_div(params.state_columns(), kPanel);
  // Blocks that share a head repeat its preparation, which is worth it only on multiprocessors that would
  // idle.
  const bool spread = heads * panels <= device_info(problem.device.index).multiprocessors;
  const int groups = spread || panels == 1 ? 1 : Config::Rule::kGroups;
  launch(scan_kernel<Config>,
         {"the delta rule's scan", heads * ceil_div(panels, groups), Config::kThreads,
          sizeof(typename Config::Shared), stream},
         params, typename Config::Loader(params), groups);
}

template <template <typename, int> class Rule, bool kHopper>
void launch_for_shape(const ScanParams& params, cudaStream_t stream) {
  const int key_dim = padded_key_dim(params.problem.key_dim);
  const auto with_element = [&]<typename T>() {
    if (key_dim == 64) return launch_for_config<ScanConfig<Rule<T, 64>, kHopper>>(params, stream);
    if (key_dim == 128) return launch_for_config<ScanConfig<Rule<T, 128>, kHopper>>(params, stream);
    return launch_for_config<ScanConfig<Rule<T, 256>, kHopper>>(params, stream);
  };
  if (params.problem.q.dtype == DType::kBFloat16) return with_element.template operator()<bf16>();
  return with_element.template operator()<fp16>();
}

}  // namespace headwater::delta::cuda::chunked
