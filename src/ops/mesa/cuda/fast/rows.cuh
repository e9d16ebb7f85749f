// A warp's 16 rows as an fp16 operand, and their products.
//
// Every row has a unit of its own, a power of two that puts its largest element in [1, 2). So no operand
// overflows or underflows, whatever the size of the inputs or of the loss, and a bf16 input is exact.
#pragma once

#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/fragment.cuh"
#include "cuda/lanes.cuh"

namespace headwater::mesa::cuda::fast {

using namespace headwater::cuda;  // NOLINT(google-build-using-namespace): the tile layer

template <typename F>
HW_DEVICE PerRow per_row(F f) {
  return {{f(0), f(1)}};
}

HW_DEVICE PerRow operator*(const PerRow& a, const PerRow& b) {
  return per_row([&](int r) { return a.x[r] * b.x[r]; });
}

HW_DEVICE PerRow operator*(const PerRow& a, float b) { return a * PerRow{{b, b}}; }

// Of term(n, i), for element i of fragment n.
template <int kCount, typename Term>
HW_DEVICE PerRow row_sums(Term term) {
  PerColumn sums{};
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) sums.x[i % 4] += term(n, i);
  }
  return per_row([&](int r) { return sum_lanes<4>(sums.x[2 * r] + sums.x[2 * r + 1]); });
}

HW_DEVICE void put_column_sums(float* to, const Fragment& a) {
#pragma unroll
  for (int slot = 0; slot < 4; ++slot) {
    const int upper = Fragment::element(0, slot);
    const float sum = sum_lanes<8>(a[upper] + a[Fragment::element(1, slot)], 4);
    if (lane_id() < 4) to[Fragment::column(upper)] = sum;
  }
}

// To about 22 bits, without sqrtf()'s slow path.
HW_DEVICE float root(float x) { return x == 0.0F ? 0.0F : x * rsqrtf(x); }

// The power of two at or below x, but not so small or large that its reciprocal is no normal number.
HW_DEVICE float power_below(float x) {
  return __int_as_float(min(max(__float_as_int(x) & 0x7f800000, 2 << 23), 252 << 23));
}

template <int kCount>
HW_DEVICE PerRow largest_of(const Fragment (&values)[kCount], const PerRow& floor) {
  PerColumn top{{floor.x[0], 0.0F, floor.x[1], 0.0F}};
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int i = 0; i < Fragment::kElements; ++i) top.x[i % 4] = fmaxf(top.x[i % 4], fabsf(values[n][i]));
  }
  return per_row([&](int r) { return fmaxf(top.x[2 * r], top.x[2 * r + 1]); });
}

template <int kCount>
struct Rows {
  Left x[kCount];
  PerRow unit;  // 0 for a row of zeros

  Rows() = default;

  // Of the fragments that fragment(n) makes, given a lane's largest magnitudes.
  template <typename F>
  HW_DEVICE Rows(const PerRow& own_largest, F fragment) {
    const PerRow largest = per_row([&](int r) { return max_lanes<4>(own_largest.x[r]); });
    const PerRow inverse = per_row([&](int r) { return reciprocal(power_below(largest.x[r])); });
    unit = per_row([&](int r) { return largest.x[r] == 0.0F ? 0.0F : power_below(largest.x[r]); });
#pragma unroll
    for (int n = 0; n < kCount; ++n) x[n] = narrow<fp16>(fragment(n) * inverse);
  }

  // The units are no smaller than for an element of size `floor`.
  HW_DEVICE explicit Rows(const Fragment (&values)[kCount], const PerRow& floor = {})
      : Rows(largest_of(values, floor), [&](int n) { return values[n]; }) {}

  // Without the unit.
  HW_DEVICE float at(int n, int i) const { return widen<fp16>(x[n])[i]; }

  HW_DEVICE PerRow squares() const {
    return row_sums<kCount>([&](int n, int i) { return at(n, i) * at(n, i); });
  }

  HW_DEVICE PerRow lengths() const {
    const PerRow sums = squares();
    return unit * per_row([&](int r) { return root(sums.x[r]); });
  }

  HW_DEVICE PerRow dot(const Fragment (&values)[kCount]) const {
    return unit * row_sums<kCount>([&](int n, int i) { return at(n, i) * values[n][i]; });
  }

  // Applies the L2 norm, and returns its factor.
  HW_DEVICE PerRow normalise() {
    const PerRow length = lengths();
    const PerRow factor = per_row([&](int r) { return rhypotf(length.x[r], sqrtf(kL2NormEpsilon)); });
    unit = unit * factor;
    return factor;
  }

  // From the gradient of the normalised rows to that of the given ones.
  HW_DEVICE void pull_back(Fragment (&gradient)[kCount], const PerRow& factor) const {
    const PerRow along = dot(gradient) * unit;
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      gradient[n] = generate([&](int i) { return factor[i] * fmaf(-along[i], at(n, i), gradient[n][i]); });
  }
};

// The norm of a value for each of the warp's rows.
HW_DEVICE float warp_norm(const PerRow& a) {
  const float unit = power_below(max_lanes(fmaxf(fabsf(a.x[0]), fabsf(a.x[1]))));
  const PerRow scaled = a * reciprocal(unit);
  return unit * root(sum_lanes<8>(scaled.x[0] * scaled.x[0] + scaled.x[1] * scaled.x[1], 4));
}

// A matrix of 16 x 16 blocks, each stored as ldmatrix reads it. It has the same form in global memory, where
// a warp's accesses are then contiguous too.
template <int kRows, int kColumns>
struct Blocks {
  uint4 data[kRows][kColumns][kWarpSize];

  HW_DEVICE void put(int row, int column, const Left& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words(row, column)[i * kWarpSize] = block.x[i];
  }

  HW_DEVICE Left get(int row, int column) const {
    const std::uint32_t* const own = const_cast<Blocks*>(this)->words(row, column);
    return {{{own[0], own[kWarpSize], own[2 * kWarpSize], own[3 * kWarpSize]}}};
  }

  // These give b(n, d), for a product that sums over d. They are for shared memory.
  HW_DEVICE auto along_rows() const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned swapped = (lane & 7) | (lane & 8) << 1 | (lane & 16) >> 1;
    return [this, swapped](int n, int d) { return Right{load_matrices(&data[n][d][swapped])}; };
  }

  HW_DEVICE auto down_columns() const {
    return [this](int n, int d) { return Right{load_matrices<true>(&data[d][n][threadIdx.x % kWarpSize])}; };
  }

 private:
  HW_DEVICE std::uint32_t* words(int row, int column) {
    return reinterpret_cast<std::uint32_t*>(data[row][column]) + lane_id();
  }
};

// sums[n] += the sum over d of a[d] b(n, d)^T
template <int kCount, int kDepth, typename B>
HW_DEVICE void multiply_all(Fragment (&sums)[kCount], const Left (&a)[kDepth], B b) {
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) multiply<fp16>(sums[n], a[d], b(n, d));
  }
}

// The same for rows with their units, times a factor. It goes two fragments at a time, to spare registers.
template <int kCount, int kDepth, typename B>
HW_DEVICE void add_products(Fragment (&sums)[kCount], const Rows<kDepth>& a, const PerRow& factor, B b) {
  const PerRow whole = factor * a.unit;
#pragma unroll
  for (int first = 0; first < kCount; first += 2) {
    Fragment terms[2];
    multiply_all(terms, a.x, [&](int n, int d) { return b(first + n, d); });
#pragma unroll
    for (int n = 0; n < 2; ++n)
      sums[first + n] = generate([&](int i) { return fmaf(whole[i], terms[n][i], sums[first + n][i]); });
  }
}

}  // namespace headwater::mesa::cuda::fast
