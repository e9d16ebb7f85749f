// Softmax attention. In a sequence of Tq queries and Tk keys, query i lies on key d = i + Tk - Tq, and
//
//   s_j = softcap * tanh(scale * q_i . k_j / softcap) - slope * |d - j|
//   lse = log(sum_j exp(s_j))        over the keys that it sees: d - left <= j <= d + right
//   o_i = sum_j exp(s_j - lse) v_j
//
// A query that sees no key, or belongs to no sequence, gives zeros and an lse of -inf.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headwater/errors.h"
#include "headwater/options.h"
#include "headwater/tensor.h"

namespace headwater {

// Keys and values from earlier calls. Every index tensor is int32 or int64, and none is modified.
struct KVCache {
  MutableTensor k;  // [rows, capacity, HK, K], or [pages, page size, HK, K] with a page table
  MutableTensor v;  // likewise, with V channels
  Tensor lengths;   // [N]: the position of each sequence's first new token
  std::optional<Tensor> page_table;  // [rows, pages in a row]
  std::optional<Tensor> rows;        // [N]: the row of the cache, or of its page table; by default n
  std::optional<Tensor> starts;      // [N]: the position of each sequence's first key; by default 0
};

// Rotates the first R channels of the queries and the new keys, and rounds them to their dtype. Token i of a
// sequence has the position lengths[n] + i.
struct Rotary {
  Tensor cos;                   // [positions, R / 2]
  Tensor sin;                   // the same
  bool interleaved = false;     // pairs channel 2c with 2c + 1, rather than c with c + R / 2
  bool advance_queries = true;  // if false, all of a sequence's queries have the position of its first
};

// How many keys a query sees on either side of its own. An absent side is open.
struct SlidingWindow {
  std::optional<std::int64_t> left;
  std::optional<std::int64_t> right;
};

// Which weights are dropped depends only on the state, the sequence, the head, and i and j.
struct Dropout {
  float probability = 0.0F;  // in [0, 1); rounded to a multiple of 2^-16 below 1
  Tensor state;              // int64 [2], on the tensors' device: a seed and an offset
};

struct AttentionInputs {
  Tensor q;  // [B, Tq, H, K]
  // With a cache, these are appended to it first, and may both be absent.
  std::optional<Tensor> k;  // [B, Tk, HK, K]; head h uses key head h / (H / HK)
  std::optional<Tensor> v;  // [B, Tk, HK, V]
};

struct AttentionOptions {
  std::optional<float> scale;  // K ** -0.5 by default
  bool causal = false;         // a window whose right side is 0
  SlidingWindow window;
  std::optional<float> softcap;        // positive
  std::optional<Tensor> alibi_slopes;  // [H] or [N, H]
  std::optional<Dropout> dropout;      // not with a cache

  // [N + 1] offsets of packed sequences along time, and [N] counts of the leading tokens of each sequence
  // that are in use. The keys follow the queries' unless they have their own.
  std::optional<Tensor> cu_seqlens;
  std::optional<Tensor> cu_seqlens_k;
  std::optional<Tensor> used_lengths;
  std::optional<Tensor> used_lengths_k;

  std::optional<KVCache> cache;  // forward only
  std::optional<Rotary> rotary;  // only with a cache

  // The most parts into which the forward pass may cut a sequence's keys, to attend to them side by side:
  // from 1 to 256. By default it is chosen for the device. The batch-invariant mode makes no cut.
  std::optional<int> splits;
  bool deterministic = false;  // the backward pass gives the same bits each time, as the forward always does
};

struct AttentionOutputs {
  MutableTensor o;                   // [B, Tq, H, V]
  std::optional<MutableTensor> lse;  // fp32 [B, Tq, H]
  // For debugging; only with lse, and not with a cache. fp32 [B, Tq, H, any width]: exp(s_j - lse) for the
  // first keys j of the query's own sequence, negated if dropped, and 0 for a key that it does not see.
  std::optional<MutableTensor> probabilities;
};

// The forward pass's results, and their gradients.
struct AttentionOutputGradients {
  Tensor o;
  Tensor lse;
  Tensor d_o;
  std::optional<Tensor> d_lse;  // absent counts as zeros
};

struct AttentionGradients {
  MutableTensor q;
  MutableTensor k;
  MutableTensor v;
};

std::size_t attention_forward_workspace_bytes(const AttentionInputs& inputs, const AttentionOptions& options);
std::size_t attention_backward_workspace_bytes(const AttentionInputs& inputs,
                                               const AttentionOptions& options);

void attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                       const AttentionOutputs& outputs, const Execution& execution);

void attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                        const AttentionOutputGradients& output_gradients, const AttentionGradients& gradients,
                        const Execution& execution);

// The results of the same queries over P disjoint sets of keys. A part whose lse is -inf counts for nothing,
// whatever its o holds.
struct AttentionParts {
  Tensor o;    // [P, B, T, H, V]
  Tensor lse;  // fp32 [P, B, T, H]
};

struct AttentionPartGradients {
  MutableTensor o;
  MutableTensor lse;
};

// Gives the result over the union of the sets. `o` may have any of the three dtypes. Neither pass needs a
// workspace.
void merge_attention_forward(const AttentionParts& parts, const MutableTensor& o,
                             const std::optional<MutableTensor>& lse, const Execution& execution);

void merge_attention_backward(const AttentionParts& parts, const Tensor& d_o,
                              const std::optional<Tensor>& d_lse, const AttentionPartGradients& gradients,
                              const Execution& execution);

}  // namespace headwater
