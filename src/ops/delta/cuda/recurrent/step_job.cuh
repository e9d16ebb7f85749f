// What the decoding step is given.
//
// A small step's time is one thread's way through the kernel, on which each new 64 bytes of parameters cost
// 40 to 60 ns. So a job puts what the usual step reads close together, and a load takes no branch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/divisor.h"
#include "ops/delta/cuda/recurrent/scan.cuh"

namespace headwater::delta::cuda::recurrent {

// An element of any float dtype on its way from memory. The member of the other size is 0.
struct Element {
  std::uint32_t word = 0, half = 0;
};

// A tensor of tokens. A row is a sequence of a dense batch, or a token of a packed one.
class Rows {
 public:
  Rows(const View& view, const Sequences& sequences)
      : data_(static_cast<std::byte*>(view.data)),
        row_bytes_(view.stride[sequences.packed() ? 1 : 0] * size_of(view.dtype)),
        head_bytes_(view.stride[2] * size_of(view.dtype)),
        channel_bytes_(view.stride[3] * size_of(view.dtype)),
        dtype_(view.dtype),
        wide_(view.dtype == DType::kFloat32 ? 1 : 0) {}

  HW_DEVICE explicit operator bool() const { return data_ != nullptr; }

  // What does not exist is 0.
  HW_DEVICE Element fetch(unsigned row, unsigned head, unsigned channel, bool exists) const {
    const std::byte* element = at(row, head, channel);
    Element x;  // Spelled out, or the compiler would branch.
    asm volatile(
        "{ .reg .pred exists, word, half; setp.ne.b32 exists, %3, 0; setp.ne.and.b32 word|half, %4, 0, "
        "exists; "
        "@word ld.global.u32 %0, [%2]; @half ld.global.u16 %1, [%2]; }"
        : "+r"(x.word), "+r"(x.half)
        : "l"(element), "r"(int{exists}), "r"(wide_)
        : "memory");
    return x;
  }

  HW_DEVICE float widen(const Element& x) const {
    const float as_fp16 = opaque(unpack<fp16>(x.half).x);
    return dtype_ == DType::kFloat16 ? as_fp16 : __uint_as_float(x.half * 0x10000 + x.word);
  }

  HW_DEVICE void store(unsigned row, unsigned head, unsigned channel, float x) const {
    store_float({at(row, head, channel), dtype_}, 0, x);
  }

 private:
  HW_DEVICE std::byte* at(unsigned row, unsigned head, unsigned channel) const {
    return data_ + row * row_bytes_ + head * head_bytes_ + channel * channel_bytes_;
  }

  std::byte* data_;
  std::int64_t row_bytes_, head_bytes_, channel_bytes_;
  DType dtype_;
  int wide_;
};

struct StepJob {
  Divisor slices, heads;  // that a block's number is divided by
  Divisor group;          // value heads to each key head
  int key_dim, value_dim;
  float scale, lower_bound;
  GateForm gate_form;
  BetaActivation beta_activation;
  bool qk_l2norm, key_rate;
  bool simple;  // sequence n is row n, with one token and state n, so the last three members are not read

  View initial_state;
  Rows q, k, g, v;
  Rows first, second;  // KDA's dt_bias and beta, or DPLR's a and b
  Rows a_log, o;
  View final_state;

  Sequences sequences;
  Slots read, write;

  StepJob(const Problem& p, const Forward& results, int slice_count)
      : slices(slice_count),
        heads(p.value_heads),
        group(p.value_heads / p.key_heads),
        key_dim(p.key_dim),
        value_dim(p.value_dim),
        scale(p.scale),
        lower_bound(p.gate.lower_bound),
        gate_form(p.gate.form),
        beta_activation(p.beta_activation),
        qk_l2norm(p.qk_l2norm),
        key_rate(p.key_rate),
        simple(!p.sequences.packed() && p.sequences.pieces == nullptr && p.sequences.tokens == 1 && !p.pool),
        initial_state(p.initial_state),
        q(p.q, p.sequences),
        k(p.k, p.sequences),
        g(p.g, p.sequences),
        v(p.v, p.sequences),
        first(p.rule == Rule::kDplr ? p.a : p.gate.dt_bias, p.sequences),
        second(p.rule == Rule::kDplr ? p.b : p.beta, p.sequences),
        a_log(p.gate.a_log, p.sequences),
        o(results.o, p.sequences),
        final_state(results.final_state),
        sequences(p.sequences),
        read(p.pool.read),
        write(p.pool.write) {}
};

}  // namespace headwater::delta::cuda::recurrent
