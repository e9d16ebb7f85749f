// The scan over a sequence in chunks of 16 tokens, forward or in reverse.
//
// A block takes one head of one sequence, or a slice of its values. One or two warpgroups hold the state and
// step through the chunks (state.cuh). Every other warp owns one slot of a ring, and loads and prepares every
// chunk that falls to it, alone (prepare.cuh). So the long latencies of a chunk overlap with those of its
// neighbours, and no barrier spans the block.
#pragma once

#include "cuda/launch.h"
#include "ops/delta/cuda/chunked/loader.cuh"
#include "ops/delta/cuda/chunked/prepare.cuh"
#include "ops/delta/cuda/chunked/state.cuh"

namespace headwater::delta::cuda::chunked {

template <typename T, int kKeyDim, bool kHopper>
struct ScanConfig {
  using Element = T;
  using Loader = std::conditional_t<kHopper, TmaLoader, LaneLoader>;
  static constexpr bool kVectorsOnly = kHopper;
  static constexpr int kPanels = kKeyDim / kPanel;
  static constexpr int kGroups = most_groups(kKeyDim);
  static constexpr int kSlots = (kHopper ? 4 : 2) * kGroups;  // as many as shared memory takes
  static constexpr int kStateWarps = kGroups * kWarpgroupWarps;
  static constexpr int kThreads = (kStateWarps + kSlots) * kWarpSize;

  // Only a block of 512 threads with a wide state needs to move registers to it.
  static constexpr int kRegisters = 128;
  static constexpr int kStateRegisters = kThreads == 512 && kKeyDim == 128 ? 144 : kRegisters;
  static constexpr int kPreparerRegisters = 2 * kRegisters - kStateRegisters;

  struct Shared {
    Slot<kPanels, kGroups> slots[kSlots];
    GateTable<kKeyDim> gate;
  };
  static_assert(kHopper || sizeof(Shared) <= kPortableSharedBytes);
};

// The sequence that is rank-th in length, so that the longest start first. Past 32 sequences the order
// matters little.
HW_DEVICE std::int64_t sequence_by_length(const Sequences& sequences, std::int64_t rank) {
  if (!sequences.packed() || sequences.count > kWarpSize) return rank;
  const std::int64_t length = lane_id() < sequences.count ? sequences.span(lane_id()).length : -1;
  int longer = 0;
  for (int lane = 0; lane < sequences.count; ++lane) {
    const std::int64_t other = __shfl_sync(kAllLanes, length, lane);
    longer += other > length || (other == length && lane < lane_id());
  }
  return __ffs(__ballot_sync(kAllLanes, longer == rank)) - 1;
}

HW_DEVICE Job find_job(const ScanParams& params, int groups) {
  const Problem& problem = params.problem;
  const Sequences& sequences = problem.sequences;
  const unsigned slices = ceil_div(params.state_columns(), groups * kPanel);
  std::int64_t state = blockIdx.x / slices / problem.value_heads;
  Block part;
  if (params.segment == 0) {
    state = sequence_by_length(sequences, state);
    part = {state, sequences.span(state)};
  } else {
    part = sequences.block(state, params.segment);
  }
  const Span& span = part.span;
  const int head = static_cast<int>(blockIdx.x / slices % problem.value_heads);
  return {.state = static_cast<int>(state),
          .first_block = static_cast<int>(sequences.first_block(part.sequence, kBlock) +
                                          (span.begin - sequences.span(part.sequence).begin) / kBlock),
          .batch = static_cast<int>(span.batch),
          .begin = static_cast<int>(span.begin),
          .length = static_cast<int>(span.length),
          .head = head,
          .key_head = problem.key_head(head),
          .first_value = static_cast<int>(blockIdx.x % slices) * groups * kPanel,
          .groups = groups,
          .chunks = ceil_div(static_cast<int>(span.length), kChunk),
          .reverse = params.reverse};
}

template <typename Config>
HW_DEVICE void hold_state(const ScanParams& params, const Job& job, typename Config::Shared& shared,
                          int warp) {
  State<Config> state(params, job, warp);
  const auto for_each_chunk = [&](auto take) {
#pragma unroll 1
    for (unsigned step = 0; step < job.chunks; ++step) {
      auto& slot = shared.slots[step % Config::kSlots];
      slot.ready.wait(step / Config::kSlots);
      take(slot, job.chunk_at(step));
      slot.consumed.arrive();
    }
  };
  params.summarize ? state.set_identity() : state.read(params.first_state);
  if (job.reverse) {
    for_each_chunk([&](auto& slot, int chunk) { state.step_backward(slot, chunk); });
  } else {
    for_each_chunk([&](auto& slot, int chunk) { state.step_forward(slot, chunk); });
  }
  state.write(params.last_state);
}

template <typename Config>
HW_DEVICE void fill_slot(const ScanParams& params, const typename Config::Loader& loader, const Job& job,
                         typename Config::Shared& shared, int index) {
  auto& slot = shared.slots[index];
  Preparer<typename Config::Element, Config::kPanels, Config::kGroups> preparer(params, job, shared.gate,
                                                                                slot);
#pragma unroll 1
  for (int step = index, round = 0; step < job.chunks; step += Config::kSlots, ++round) {
    if (round > 0) slot.consumed.wait(round - 1);
    loader.start(slot, job, step);
    const auto beta = preparer.fetch_beta(step);
    loader.finish(slot, job, step, round);
    preparer.prepare(step, beta);
    slot.ready.arrive();
  }
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads, 1) void scan_kernel(const __grid_constant__ ScanParams params,
                                                                   const __grid_constant__
                                                                   typename Config::Loader loader,
                                                                   int groups) {
  auto& shared = shared_memory<typename Config::Shared>();
  const Job job = find_job(params, groups);
  if (params.segment != 0 && job.length == 0) return;
  shared.gate.fill(params.problem, job.head, Config::kPanels * kPanel, threadIdx.x, Config::kThreads);
  if (threadIdx.x < Config::kSlots) {
    shared.slots[threadIdx.x].loaded.init(1);
    shared.slots[threadIdx.x].ready.init(1);
    shared.slots[threadIdx.x].consumed.init(groups * kWarpgroupWarps);
  }
  __syncthreads();

  const int warp = warp_id();
  if (warp < Config::kStateWarps) {
    set_registers<Config::kRegisters, Config::kStateRegisters>();
    if (warp < groups * kWarpgroupWarps) hold_state<Config>(params, job, shared, warp);
  } else {
    set_registers<Config::kRegisters, Config::kPreparerRegisters>();
    fill_slot<Config>(params, loader, job, shared, warp - Config::kStateWarps);
  }
}

template <typename Config>
void launch_scan(const ScanParams& params, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const std::int64_t heads =
      problem.value_heads *
      (params.segment == 0 ? problem.sequences.count : problem.sequences.block_capacity(params.segment));
  const int panels = ceil_div(params.state_columns(), kPanel);
  // Blocks that share a head repeat its preparation, which is worth it only on multiprocessors that would
  // idle.
  const bool spread = heads * panels <= device_info(problem.device.index).multiprocessors;
  const int groups = spread || panels == 1 ? 1 : Config::kGroups;
  launch(scan_kernel<Config>,
         {"kda scan", heads * ceil_div(panels, groups), Config::kThreads, sizeof(typename Config::Shared),
          stream},
         params, typename Config::Loader(params), groups);
}

template <bool kHopper>
void launch_scan(const ScanParams& params, cudaStream_t stream) {
  const int key_dim = padded_key_dim(params.problem.key_dim);
  const auto with_element = [&]<typename T>() {
    if (key_dim == 64) return launch_scan<ScanConfig<T, 64, kHopper>>(params, stream);
    if (key_dim == 128) return launch_scan<ScanConfig<T, 128, kHopper>>(params, stream);
    return launch_scan<ScanConfig<T, 256, kHopper>>(params, stream);
  };
  if (params.problem.q.dtype == DType::kBFloat16) return with_element.template operator()<bf16>();
  return with_element.template operator()<fp16>();
}

}  // namespace headwater::delta::cuda::chunked
