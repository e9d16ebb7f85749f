// A thread's share of a state: one quad of values, by the quads of keys that are dealt to its lane. Being
// made of 4 x 4 squares, it moves in 16-byte accesses whichever axis is contiguous. Whatever lies past the
// head sizes is zero.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/lanes.cuh"
#include "cuda/stored.cuh"
#include "ops/delta/cuda/recurrent/scan.cuh"
#include "ops/delta/cuda/recurrent/tape.h"

namespace headwater::delta::cuda::recurrent {

// kLanes lanes share kKeys keys. A `place` gives the head, the first key and value, and the end of the
// values.
template <int kKeys, int kLanes = kKeyLanes>
struct State {
  static constexpr int kRows = kKeys / kLanes;

  float rows[kRows][kQuad] = {};

  // A row's key, counted from the thread's first.
  static HW_DEVICE constexpr int key(int row) { return row / kQuad * kLanes * kQuad + row % kQuad; }

  // Neither does anything without a slot. The state in memory has elements of type E.
  template <typename E>
  HW_DEVICE void load(int key_dim, const auto& place, const StateView& from, std::int64_t slot) {
    visit<E>(
        key_dim, place, from, slot,
        [](bool exists, const E* at, float& a, float& b, float& c, float& d) {
          const float4 quad = kRows <= kFewRows ? load_quad(at, exists) : load_quad(or_zeros(exists, at));
          a = quad.x, b = quad.y, c = quad.z, d = quad.w;
        },
        [](bool exists, const E* at, float& x) {
          x = kRows <= kFewRows ? load_single(at, exists) : load_single(or_zeros(exists, at));
        });
  }

  template <typename E>
  HW_DEVICE void store(int key_dim, const auto& place, const StateView& to, std::int64_t slot) {
    visit<E>(
        key_dim, place, to, slot,
        [](bool exists, E* at, float a, float b, float c, float d) {
          if (exists) store_quad(at, {a, b, c, d});
        },
        [](bool exists, E* at, float x) {
          if (exists) store_single(at, x);
        });
  }

  // Keeps the state if `position`, counted from the start of the sequence, is an edge between two chunks.
  template <int kChunk>
  HW_DEVICE void checkpoint(const Problem& p, const Place& place, const Span& span, std::int64_t position,
                            const Checkpoints& to) const {
    if (position == 0 || position % kChunk != 0 || place.value >= place.slice_end) return;
    float4* first =
        to.keys<kChunk>(p, span.batch, span.begin + position, place.head, place.value) + place.key;
    const int keys = p.key_dim - place.key;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (key(i) < keys) first[key(i)] = {rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
    }
  }

 private:
  // Quads along the keys pass through a second set of registers, for which 256 keys leave no room.
  static constexpr int kRowsAtOnce = 16;
  static constexpr int kFewRows = 8;  // see or_zeros()

  // Pairs each register with its address, through `quad` if the strides allow and through `single` if not.
  template <typename E, int kBegin = 0, typename Quad, typename Single>
  HW_DEVICE void visit(int key_dim, const auto& place, const StateView& state, std::int64_t slot, Quad quad,
                       Single single) {
    constexpr int kEnd = std::min(kBegin + kRowsAtOnce, kRows);
    if (!state.view || slot == kNoSlot || place.value >= place.slice_end) return;
    const View& view = state.view;
    E* first = opaque(view.at<E>(slot, place.head, place.key, place.value));
    const int keys = key_dim - place.key;
    const int values = place.slice_end - place.value;

    if (state.quads == StateView::Quads::kAlongValues) {
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i) {
        quad(key(i) < keys, first + key(i) * view.stride[2], rows[i][0], rows[i][1], rows[i][2], rows[i][3]);
      }
    } else if (state.quads == StateView::Quads::kAlongKeys) {
#pragma unroll
      for (int i = kBegin; i < kEnd; i += kQuad) {
#pragma unroll
        for (int j = 0; j < kQuad; ++j) {
          quad(key(i) < keys && j < values, first + j * view.stride[3] + key(i), rows[i][j], rows[i + 1][j],
               rows[i + 2][j], rows[i + 3][j]);
        }
      }
    } else {
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i) {
#pragma unroll
        for (int j = 0; j < kQuad; ++j) {
          single(key(i) < keys && j < values, first + key(i) * view.stride[2] + j * view.stride[3],
                 rows[i][j]);
        }
      }
    }
    if constexpr (kEnd < kRows) {
      if (key(kEnd) < keys) visit<E, kEnd>(key_dim, place, state, slot, quad, single);
    }
  }
};

// What meets a square of the state: the aligned quad from `first` on, read in one go.
template <typename T>
HW_DEVICE std::array<T, kQuad> quad_at(const T& first) {
  struct alignas(16) Quad {
    std::array<T, kQuad> elements;
  };
  const Quad quad = reinterpret_cast<const Quad&>(first);
  return quad.elements;
}

// Completes a sum over keys, of which each thread has done its own rows.
HW_DEVICE void sum_keys(const Place& place, float (&x)[kQuad]) {
#pragma unroll
  for (int j = 0; j < kQuad; ++j) x[j] = sum_lanes<kKeyLanes>(x[j], place.key_lane_step);
}

}  // namespace headwater::delta::cuda::recurrent
