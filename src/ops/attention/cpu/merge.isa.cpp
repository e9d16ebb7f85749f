// Merges the partial results of one row. With the shares w_p = exp(lse_p - lse):
//
//   lse = log(sum_p exp(lse_p))        o = sum_p w_p o_p
//   d_o_p = w_p d_o                    d_lse_p = w_p (d_o . (o_p - o) + d_lse)
#include "cpu/copy.h"
#include "ops/attention/cpu/kernels.h"
#include "ops/attention/cpu/weights.h"

namespace headwater::attention::cpu::HW_ISA {
namespace {

using headwater::cpu::head_rows;
using headwater::cpu::Slice;

struct Channels {
  alignas(kBufferAlignment) float values[kMaxHeadDim];

  Matrix matrix() { return {values, kMaxHeadDim}; }
};

class MergedRow {
 public:
  MergedRow(const Merge& parts, const RowIndex& row) : parts_(parts), row_(row) {
    for (int part = 0; part < parts.count; ++part) peak_ = lse_of(part) > peak_ ? lse_of(part) : peak_;
    for (int part = 0; part < parts.count; ++part) total_ += weight(part);

    clear(o.matrix(), 1, padded(parts.value_dim));
    for (int part = 0; part < parts.count; ++part) {
      if (is_empty(part)) continue;
      Channels partial;
      read(channels(parts.o, part), partial.matrix());
      const float factor = share(part);
      for (int col = 0; col < parts.value_dim; col += kLanes) {
        store(o.values + col, fma(factor, load(partial.values + col), load(o.values + col)));
      }
    }
  }

  float lse() const { return peak_ + __builtin_logf(total_); }
  bool is_empty(int part) const { return lse_of(part) == -kInfinity; }

  // Not by way of lse(), whose rounding would show if it is huge.
  float share(int part) const { return weight(part) / total_; }

  float& element(const View& view) const { return *view.at<float>(row_.batch, row_.token, row_.head); }
  float& element(const Parts& views, int part) const { return (&element(views.first))[part * views.stride]; }

  Slice channels(const View& view) const {
    return head_rows(view, row_.batch, row_.token, row_.head, 1, parts_.value_dim);
  }
  Slice channels(const Parts& views, int part) const {
    Slice slice = channels(views.first);
    slice.data = static_cast<std::byte*>(slice.data) + part * views.stride * size_of(slice.dtype);
    return slice;
  }

  Channels o;

 private:
  float lse_of(int part) const { return element(parts_.lse, part); }
  float weight(int part) const { return __builtin_expf(lse_of(part) - origin(peak_)); }

  const Merge& parts_;
  const RowIndex& row_;
  float peak_ = -kInfinity;
  float total_ = 0.0F;
};

}  // namespace

void merge_row(const Merge& parts, const Forward& results, const RowIndex& row) {
  MergedRow merged(parts, row);
  write(merged.o.matrix(), merged.channels(results.o));
  if (results.lse) merged.element(results.lse) = merged.lse();
}

void merge_row_backward(const Merge& parts, const MergeBackward& gradients, const RowIndex& row) {
  const MergedRow merged(parts, row);
  const float d_lse = gradients.d_lse ? merged.element(gradients.d_lse) : 0.0F;
  Channels d_o;
  read(merged.channels(gradients.d_o), d_o.matrix());

  for (int part = 0; part < parts.count; ++part) {
    Channels partial;  // o_p, and then its gradient
    float d_part_lse = 0.0F;
    if (merged.is_empty(part)) {
      clear(partial.matrix(), 1, padded(parts.value_dim));
    } else {
      read(merged.channels(parts.o, part), partial.matrix());
      const float share = merged.share(part);
      Vec pull{};
      for (int col = 0; col < parts.value_dim; col += kLanes) {
        pull = fma(load(d_o.values + col), load(partial.values + col) - load(merged.o.values + col), pull);
        store(partial.values + col, share * load(d_o.values + col));
      }
      d_part_lse = share * (sum(pull) + d_lse);
    }
    write(partial.matrix(), merged.channels(gradients.d_part_o, part));
    merged.element(gradients.d_part_lse, part) = d_part_lse;
  }
}

}  // namespace headwater::attention::cpu::HW_ISA
