#include "ops/mesa/cpu/solver.h"

#include "cpu/copy.h"
#include "cpu/vec.h"

namespace headwater::mesa::cpu::HW_ISA {
namespace {

using namespace headwater::cpu::HW_ISA;

constexpr int kVectors = kChunk / kLanes;

// Below this, terms of a dot product are lost to underflow, and the method diverges if it goes on. As b is
// normalised, a residual with such a square counts as exact.
constexpr float kLeastDot = 0x1p-100F;

// Calls body(row, col) for each vector.
template <typename Body>
HW_INLINE void for_each_vector(int rows, Body body) {
  for (int row = 0; row < rows; ++row) {
    HW_UNROLL
    for (int col = 0; col < kChunk; col += kLanes) body(row, col);
  }
}

float least(const float* values, int count) {
  float found = values[0];
  for (int i = 1; i < count; ++i) found = values[i] < found ? values[i] : found;
  return found;
}

// The power of two at or below x, within the range where its inverse is a normal number too.
Vec power_below(Vec x) { return from_bits(to_bits(at_most(at_least(x, 0x1p-126F), 0x1p126F)) & 0x7f800000U); }

// A system that has stopped has a factor of 0, and must keep its values even if `x` is not finite.
HW_INLINE Vec add_multiple(Vec base, Vec factor, Vec x) {
  return factor == 0.0F ? base : fma(factor, x, base);
}

}  // namespace

ConjugateGradients::ConjugateGradients(const Problem& problem, const float* lamb,
                                       const SolverScratch& scratch, Packing packing, Goal goal)
    : scratch_(scratch),
      packing_(packing),
      goal_(goal),
      rows_(padded(problem.key_dim) / (packing == Packing::kSingle ? kChunk : 1)),
      max_steps_(problem.max_steps),
      tolerance_(problem.tolerance),
      least_lamb_(least(lamb, problem.key_dim)) {
  normalise();
  clear(scratch_.x, rows_, kChunk);
  copy(scratch_.r, scratch_.p, rows_, kChunk);
  dots(scratch_.r, scratch_.r, first_square_);
  for (bool& running : running_) running = true;
  measure();
}

void ConjugateGradients::start_from_guess() {
  const SolverScratch s = scratch_;
  for_each_vector(
      rows_, [s](int row, int col) { store(s.r[row] + col, load(s.r[row] + col) - load(s.z[row] + col)); });
  copy(s.r, s.p, rows_, kChunk);
  measure();
}

void ConjugateGradients::normalise() {
  const Matrix b = scratch_.r;
  Vec most[kVectors] = {};
  for_each_vector(rows_, [&](int row, int col) {
    most[col / kLanes] = larger(most[col / kLanes], abs(load(b[row] + col)));
  });
  if (packing_ == Packing::kSingle) {
    Vec overall{};
    for (const Vec part : most) overall = larger(overall, part);
    for (Vec& part : most) part = splat(largest(overall));
  }

  Vec inverse[kVectors];
  for (int col = 0; col < kChunk; col += kLanes) {
    store(size_ + col, power_below(most[col / kLanes]));
    inverse[col / kLanes] = 1.0F / load(size_ + col);
  }
  for_each_vector(rows_,
                  [&](int row, int col) { store(b[row] + col, inverse[col / kLanes] * load(b[row] + col)); });
}

void ConjugateGradients::dots(Matrix a, Matrix b, float* to) const {
  Vec sums[kVectors] = {};
  for_each_vector(rows_, [&](int row, int col) {
    sums[col / kLanes] = fma(load(a[row] + col), load(b[row] + col), sums[col / kLanes]);
  });
  Vec overall{};
  for (const Vec part : sums) overall += part;
  for (int col = 0; col < kChunk; col += kLanes) {
    store(to + col, packing_ == Packing::kSingle ? splat(sum(overall)) : sums[col / kLanes]);
  }
}

// Stops the systems that have reached the goal. A NaN keeps running, so that take_step() passes it on.
void ConjugateGradients::measure() {
  dots(scratch_.r, scratch_.r, square_);
  float x_squares[kChunk] = {};
  if (goal_ == Goal::kError) dots(scratch_.x, scratch_.x, x_squares);

  for (int lane = 0; lane < kChunk; ++lane) {
    if (!running_[lane]) continue;
    const bool exact = square_[lane] < kLeastDot;
    const float residual = exact ? 0.0F : __builtin_sqrtf(square_[lane] / first_square_[lane]);
    const bool error_may_show =
        goal_ == Goal::kError &&
        __builtin_sqrtf(square_[lane]) > tolerance_ * least_lamb_ * __builtin_sqrtf(x_squares[lane]);
    progress_.residuals[lane] = residual;
    running_[lane] = !exact && (!(residual <= tolerance_) || error_may_show);
  }
}

bool ConjugateGradients::any_running() const {
  bool any = false;
  for (const bool running : running_) any = any || running;
  return any;
}

void ConjugateGradients::take_step() {
  const SolverScratch s = scratch_;
  float curvatures[kChunk];
  dots(s.p, s.z, curvatures);

  float lengths[kChunk] = {};
  for (int lane = 0; lane < kChunk; ++lane) {
    if (!running_[lane]) continue;
    // A curvature that is not finite comes from the inputs, and must show in the results.
    const bool sound = __builtin_isfinite(curvatures[lane]);
    if (!sound) size_[lane] = progress_.residuals[lane] = __builtin_nanf("");
    running_[lane] = sound && __builtin_fabsf(curvatures[lane]) >= kLeastDot;
    if (!running_[lane]) continue;
    lengths[lane] = square_[lane] / curvatures[lane];
    ++progress_.steps[lane];
  }
  for_each_vector(rows_, [&, s](int row, int col) {
    const Vec length = load(lengths + col);
    store(s.x[row] + col, add_multiple(load(s.x[row] + col), length, load(s.p[row] + col)));
    store(s.r[row] + col, add_multiple(load(s.r[row] + col), -length, load(s.z[row] + col)));
  });

  float before[kChunk];
  __builtin_memcpy(before, square_, sizeof before);
  measure();
  float kept[kChunk];
  for (int lane = 0; lane < kChunk; ++lane) kept[lane] = running_[lane] ? square_[lane] / before[lane] : 0.0F;
  for_each_vector(rows_, [&, s](int row, int col) {
    store(s.p[row] + col, fma(load(kept + col), load(s.p[row] + col), load(s.r[row] + col)));
  });
}

void ConjugateGradients::restore_size() const {
  const Matrix x = scratch_.x;
  for_each_vector(rows_,
                  [&](int row, int col) { store(x[row] + col, load(size_ + col) * load(x[row] + col)); });
}

}  // namespace headwater::mesa::cpu::HW_ISA
