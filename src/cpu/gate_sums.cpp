#include "cpu/gate_sums.h"

#include <algorithm>

#include "cpu/copy.h"

namespace headwater::cpu {

GateSums::GateSums(Arena& arena, std::int64_t parts, int heads, int dim)
    : parts_(parts), heads_(heads), dim_(dim), sums_(arena.take<double>(parts * heads * (dim + 1))) {}

HeadSums GateSums::start(std::int64_t part, int head) const {
  double* sums = row(part, head);
  std::fill_n(sums, dim_ + 1, 0.0);
  return {sums + dim_, sums};
}

void GateSums::finish(const GateParamGradients& gradients) const {
  // Adds up `count` columns of the sums, starting at `offset`.
  const auto total = [&](const View& gradient, int head, int offset, int count) {
    if (!gradient) return;
    for (int first = 0; first < count; first += kMaxLanes) {
      const int width = std::min(kMaxLanes, count - first);
      double totals[kMaxLanes] = {};
      for (std::int64_t part = 0; part < parts_; ++part) {
        for (int i = 0; i < width; ++i) totals[i] += row(part, head)[offset + first + i];
      }
      float rounded[kMaxLanes];
      std::ranges::transform(totals, rounded, [](double x) { return static_cast<float>(x); });
      baseline::write({rounded, 0}, token_rows(gradient, {0, 0, 1}, head, count).columns(first, width));
    }
  };
  for (int head = 0; head < heads_; ++head) {
    total(gradients.dt_bias, head, 0, dim_);
    total(gradients.a_log, head, dim_, 1);
  }
}

}  // namespace headwater::cpu
