// The tokens that belong to no sequence: those before and after a packed batch, and those past a used length.
//
// `used` holds a length for each sequence along axis 0. If it is absent, all of each sequence is used.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/sequences.h"
#include "core/view.h"

namespace headwater::cuda {

inline constexpr std::int64_t kNoSequence = -1;

// The sequence that uses a token, or kNoSequence. The sequences are not mirrored.
HW_HOST_DEVICE std::int64_t find_sequence(const Sequences& sequences, const View& used, std::int64_t batch,
                                          std::int64_t token) {
  std::int64_t sequence = batch;
  for (std::int64_t end = sequences.packed() ? sequences.count : 0; end - sequence > 1;) {
    const std::int64_t middle = (sequence + end) / 2;
    (sequences.span(middle).begin <= token ? sequence : end) = middle;
  }
  const Span span = sequences.span(sequence);
  const std::int64_t length = used ? load_index(used, used.offset(sequence, 0, 0), span.length) : span.length;
  return span.begin <= token && token < span.begin + length ? sequence : kNoSequence;
}

HW_HOST_DEVICE bool is_padding(const Sequences& sequences, const View& used, std::int64_t batch,
                               std::int64_t token) {
  if (used) return find_sequence(sequences, used, batch, token) == kNoSequence;
  if (!sequences.packed()) return false;
  const Span covered = sequences.covered();
  return token < covered.begin || token >= covered.begin + covered.length;
}

// Results of the form [batch, time, heads, dim], and what their padding holds.
struct PaddedResults {
  static constexpr int kMost = 8;

  struct Result {
    View view;  // may be absent
    int heads = 0;
    int dim = 0;
    float value = 0.0F;
  } list[kMost];
};

// One launch, or none for a dense batch without used lengths.
void fill_padding(const Sequences& sequences, const View& used, const PaddedResults& results,
                  cudaStream_t stream);

inline void zero_padding(const Sequences& sequences, const PaddedResults& results, cudaStream_t stream) {
  fill_padding(sequences, {}, results, stream);
}

}  // namespace headwater::cuda
