// The public calls that merge partial results: check everything, then hand over to the tensors' back end.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/checks.h"
#include "core/option_checks.h"
#include "headwater/attention.h"
#include "ops/attention/params.h"

namespace headwater {
namespace {

using attention::Merge;
using attention::Parts;

constexpr std::int64_t kAny = Shape::kAny;
constexpr int kMaxParts = std::numeric_limits<int>::max();

Checker checker(const AttentionParts& parts) {
  return {"merge_attention", Checker::Purpose::kRun, "outputs", parts.o.device};
}

// Takes the parts' axis off an admitted tensor.
Parts as_parts(const View& admitted, const Tensor& tensor) {
  Parts parts{.first = {admitted.data, admitted.dtype}, .stride = tensor.strides[0]};
  std::copy_n(tensor.strides.begin() + 1, tensor.rank - 1, std::begin(parts.first.stride));
  return parts;
}

Merge check_parts(Checker& check, const AttentionParts& parts) {
  const auto& sizes = parts.o.shape;
  const View o =
      check.input("outputs", parts.o, {"[P, B, T, H, V]", {kAny, kAny, kAny, kAny, kAny}}, kAnyFloat);
  const View lse = check.input("lses", parts.lse, {"[P, B, T, H]", {sizes[0], sizes[1], sizes[2], sizes[3]}},
                               kFloat32Only);
  return {.device = parts.o.device,
          .batch = sizes[1],
          .tokens = sizes[2],
          .heads = check.extent("outputs", parts.o, 3, "H", kMaxHeads),
          .value_dim = check.extent("outputs", parts.o, 4, "a head size V", kMaxHeadDim),
          .count = sizes[0] == 0 ? 0 : check.extent("outputs", parts.o, 0, "P", kMaxParts),
          .o = as_parts(o, parts.o),
          .lse = as_parts(lse, parts.lse)};
}

Shape o_shape(const Merge& merge) {
  return {"[B, T, H, V]", {merge.batch, merge.tokens, merge.heads, merge.value_dim}};
}
Shape lse_shape(const Merge& merge) { return {"[B, T, H]", {merge.batch, merge.tokens, merge.heads}}; }

bool has_rows(const Merge& merge) { return merge.batch > 0 && merge.tokens > 0; }
bool on_cpu(const Merge& merge) { return merge.device.type == DeviceType::kCpu; }

}  // namespace

void merge_attention_forward(const AttentionParts& parts, const MutableTensor& o,
                             const std::optional<MutableTensor>& lse, const Execution& execution) {
  Checker check = checker(parts);
  const Merge merge = check_parts(check, parts);
  const attention::Forward results{
      .o = check.output("o", o, o_shape(merge), kAnyFloat),
      .lse = lse ? check.output("lse", *lse, lse_shape(merge), kFloat32Only) : View{}};
  if (has_rows(merge))
    (on_cpu(merge) ? attention::cpu::merge : attention::cuda::merge)(merge, results, execution);
}

void merge_attention_backward(const AttentionParts& parts, const Tensor& d_o,
                              const std::optional<Tensor>& d_lse, const AttentionPartGradients& gradients,
                              const Execution& execution) {
  Checker check = checker(parts);
  const Merge merge = check_parts(check, parts);
  const auto like = [&](const char* name, const MutableTensor& gradient, const char* owner,
                        const Tensor& input) {
    const Shape shape = Shape::of("its input's shape", input);
    return as_parts(check.output(name, gradient, shape, DTypes::of(owner, input.dtype)), gradient);
  };
  const attention::MergeBackward views{
      .d_o = check.input("o's gradient", d_o, o_shape(merge), kAnyFloat),
      .d_lse = d_lse ? check.input("lse's gradient", *d_lse, lse_shape(merge), kFloat32Only) : View{},
      .d_part_o = like("outputs' gradient", gradients.o, "outputs", parts.o),
      .d_part_lse = like("lses' gradient", gradients.lse, "lses", parts.lse)};
  if (!has_rows(merge)) return;
  (on_cpu(merge) ? attention::cpu::merge_backward : attention::cuda::merge_backward)(merge, views, execution);
}

}  // namespace headwater
