// The algorithms that dispatch.cpp chooses among. All run on the current device.
//
// They write the rows that belong to a sequence, empty ones included; clear_gaps writes the rest.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "core/workspace.h"
#include "ops/attention/params.h"

namespace headwater::attention::cuda {

// Where a forward kernel writes. With one split that is the call's own results, and lse may be absent. With
// more it is fp32 parts with contiguous, aligned rows, for merge(); an unused part needs only its lse of
// -inf.
struct Partials {
  int splits = 1;
  Parts o, lse;
};

// fp32 parts of a tensor [batch, time, heads, dim].
Parts take_parts(Arena& arena, int count, const Sequences& sequences, int heads, int dim);

// Gives zeros, and an lse of -inf, to the rows that belong to no sequence. It launches nothing unless there
// may be some.
void clear_gaps(const Problem& problem, const Forward& results, cudaStream_t stream);

// Reads no part of a row that belongs to none of the sequences, and gives it zeros and an lse of -inf.
void merge_splits(const Problem& problem, const Partials& partials, const Forward& results,
                  cudaStream_t stream);

// TMA and wgmma. Whether it accepts a call depends on addresses and strides too.
namespace hopper {
bool supports(const Problem& problem);
bool suits_backward(const Problem& problem);    // of a call that it supports
bool keeps_rows_apart(const Problem& problem);  // likewise: no row's output depends on the rest of its tile
bool accepts(const Problem& problem, const Forward& results);
bool accepts(const Problem& problem, const Backward& gradients);
int choose_splits(const Problem& problem);
std::size_t forward_workspace_bytes();
std::size_t backward_workspace_bytes(const Problem& problem);
void forward(const Problem& problem, const Partials& results, const Execution& execution);
void backward(const Problem& problem, const Backward& gradients, const Execution& execution);
}  // namespace hopper

// A block for each tile, for some of the forward passes that Hopper supports and accepts.
namespace hopper::light {
bool suits(const Problem& problem);
int choose_splits(const Problem& problem);
void forward(const Problem& problem, const Partials& results, cudaStream_t stream);
}  // namespace hopper::light

// cp.async and mma.sync, for every call.
namespace portable {
int choose_splits(const Problem& problem);
std::size_t backward_workspace_bytes(const Problem& problem);
void forward(const Problem& problem, const Partials& results, cudaStream_t stream);
void backward(const Problem& problem, const Backward& gradients, const Execution& execution);
}  // namespace portable

// A few queries over many keys, on any GPU. It splits and merges by itself, and writes the gaps too.
namespace decode {
bool suits(const Problem& problem);  // by shapes alone
bool accepts(const Problem& problem);
std::size_t workspace_bytes(const Problem& problem);
void forward(const Problem& problem, const Forward& results, const Execution& execution);
}  // namespace decode

}  // namespace headwater::attention::cuda
