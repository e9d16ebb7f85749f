// Attention on the CPU through the public API, against its definition, on each instruction set.
#include <omp.h>

#include <numeric>
#include <random>

#include "cpp/attention_definition.h"
#include "cpp/isas.h"
#include "cpp/poisoned.h"

namespace headwater::testing {
namespace {

using Floats = std::vector<float>;
using Shape = std::initializer_list<std::int64_t>;

HW_SUITE_ON_EACH_ISA(Attention);

Tensor in(const Floats& from, Shape shape) { return Tensor::contiguous(from.data(), DType::kFloat32, shape); }
MutableTensor out(Floats& to, Shape shape) {
  return MutableTensor::contiguous(to.data(), DType::kFloat32, shape);
}

AttentionCase random_case(const AttentionShape& shape, const AttentionOptions& options = {}) {
  std::mt19937 random(shape.queries);
  const auto uniform = [&](std::int64_t count) {
    Floats result(count);
    std::ranges::generate(result, [&] { return std::uniform_real_distribution(-2.0F, 2.0F)(random); });
    return result;
  };
  const std::int64_t rows = shape.queries * shape.heads;
  const std::int64_t key_rows = shape.keys * shape.key_heads;
  return {shape,
          options,
          uniform(rows * shape.key_dim),
          uniform(key_rows * shape.key_dim),
          uniform(key_rows * shape.value_dim),
          uniform(rows * shape.value_dim),
          uniform(rows)};
}

AttentionCase with_every_feature(AttentionCase call) {
  call.options.softcap = 3.0F;
  call.threshold = 20'000;
  for (int head = 0; head < call.shape.heads; ++head) call.slopes.push_back(std::exp2(-0.7F * head));
  return call;
}

AttentionResults<float> compute(const AttentionCase& call) {
  const auto [queries, keys, heads, key_heads, key_dim, value_dim] = call.shape;
  const Shape q = {1, queries, heads, key_dim};
  const Shape k = {1, keys, key_heads, key_dim};
  const Shape v = {1, keys, key_heads, value_dim};
  const Shape o = {1, queries, heads, value_dim};
  const Shape lse = {1, queries, heads};
  const AttentionInputs inputs{in(call.q, q), in(call.k, k), in(call.v, v)};
  AttentionOptions options = call.options;
  if (!call.slopes.empty()) options.alibi_slopes = in(call.slopes, {heads});
  if (call.threshold > 0) {
    options.dropout = {call.threshold * 0x1p-16F,
                       Tensor::contiguous(call.dropout_state.data(), DType::kInt64, {2})};
  }

  AttentionResults<float> got(call, NAN);
  Poisoned forward_memory(attention_forward_workspace_bytes(inputs, options));
  Poisoned backward_memory(attention_backward_workspace_bytes(inputs, options));
  attention_forward(inputs, options,
                    {out(got.o, o), out(got.lse, lse), out(got.probabilities, {1, queries, heads, keys})},
                    {forward_memory.buffer()});
  attention_backward(inputs, options, {in(got.o, o), in(got.lse, lse), in(call.d_o, o), in(call.d_lse, lse)},
                     {out(got.dq, q), out(got.dk, k), out(got.dv, v)}, {backward_memory.buffer()});
  return got;
}

// An infinity must be matched exactly, and so must a result that is all zeros.
void expect_close(const char* name, const Floats& got, const std::vector<double>& exact, double limit) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (got[i] != exact[i]) error += std::pow(got[i] - exact[i], 2);
    if (std::isfinite(exact[i])) size += std::pow(exact[i], 2);
  }
  EXPECT_LE(std::sqrt(error), limit * std::sqrt(size)) << name;
}

void expect_definition(const AttentionCase& call) {
  const AttentionResults<float> got = compute(call);
  const AttentionResults<double> exact = define(call);
  expect_close("o", got.o, exact.o, 2e-5);
  expect_close("lse", got.lse, exact.lse, 2e-5);
  expect_close("probabilities", got.probabilities, exact.probabilities, 2e-5);
  expect_close("dq", got.dq, exact.dq, 1e-4);
  expect_close("dk", got.dk, exact.dk, 1e-4);
  expect_close("dv", got.dv, exact.dv, 1e-4);
}

TEST_P(Attention, LengthsAroundATileAndABlock) {
  for (const int queries : {1, 5, 47, 48, 49, 129}) {
    for (const int keys : {1, 17, 63, 64, 65, 200}) {
      SCOPED_TRACE(::testing::Message() << queries << " queries over " << keys << " keys");
      expect_definition(random_case({queries, keys, 4, 1, 16, 16}));
      expect_definition(random_case({queries, keys, 4, 1, 16, 16}, {.causal = true}));
    }
  }
}

TEST_P(Attention, HeadSizesAndGroups) {
  for (const AttentionShape& shape : {AttentionShape{23, 70, 1, 1, 1, 256},
                                      {23, 70, 6, 2, 256, 1},
                                      {41, 70, 7, 1, 50, 100},
                                      {23, 70, 2, 2, 192, 128},
                                      {3, 70, 200, 1, 8, 40}}) {
    SCOPED_TRACE(shape.key_dim);
    expect_definition(random_case(shape, {.causal = true}));
  }
}

TEST_P(Attention, EveryFeatureInEveryWindowAndSplit) {
  for (const SlidingWindow& window : {SlidingWindow{}, {0, 0}, {70, {}}, {{}, 9}, {21, 100}}) {
    for (const int splits : {1, 3, 256}) {
      SCOPED_TRACE(::testing::Message()
                   << window.left.value_or(-1) << " " << window.right.value_or(-1) << " " << splits);
      const AttentionOptions options{.window = window, .splits = splits};
      expect_definition(with_every_feature(random_case({129, 200, 6, 2, 12, 20}, options)));
      expect_definition(with_every_feature(random_case({230, 90, 1, 1, 12, 20}, options)));
    }
  }
}

TEST_P(Attention, AnyScale) {
  for (const float scale : {0.0F, -0.5F, 1e-20F, 3.0F}) {
    SCOPED_TRACE(scale);
    expect_definition(random_case({70, 100, 2, 1, 16, 16}, {.scale = scale, .causal = true}));
  }
}

// Each query's best key takes all the weight, if the backward pass rounds its score as the forward pass did.
TEST_P(Attention, HugeScoresOfEitherSignCancelTheirLse) {
  for (const float scale : {1.1e12F, -1.1e12F}) {
    AttentionCase call = random_case({70, 150, 2, 1, 24, 16}, {.scale = scale, .causal = true, .splits = 2});
    for (Floats* const x : {&call.q, &call.k})
      std::ranges::transform(*x, x->begin(), [](float y) { return std::abs(y); });
    expect_definition(call);
  }
}

TEST_P(Attention, SameBitsOnAnyNumberOfThreads) {
  const int before = omp_get_max_threads();
  for (const AttentionShape& shape : {AttentionShape{400, 400, 8, 1, 16, 16}, {1, 5000, 4, 1, 16, 16}}) {
    const AttentionCase call = random_case(shape, {.window = {{}, 0}});
    omp_set_num_threads(1);
    const AttentionResults<float> alone = compute(call);
    for (const int threads : {2, 2, 2, 5}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(compute(call) == alone) << threads;
    }
  }
  omp_set_num_threads(before);
}

// The pages lie in reverse order, and hold NaN but for the keys before the new ones.
TEST_P(Attention, AppendsToAPagedCacheAndAttendsOverIt) {
  constexpr std::int64_t kFresh = 3;
  constexpr std::int64_t kCached = 1100;
  constexpr std::int64_t kDim = 20;
  const AttentionCase call = random_case({kFresh, kCached + kFresh, 4, 1, kDim, kDim}, {.causal = true});
  const AttentionResults<double> exact = define(call);
  for (const std::int64_t size : {1, 7, 256}) {
    const std::int64_t pages = call.shape.keys / size + 2;
    std::vector<std::int64_t> table(pages);
    std::iota(table.rbegin(), table.rend(), 0);
    const auto paged = [&](const Floats& rows) {
      Floats pool(pages * size * kDim, NAN);
      for (std::int64_t key = 0; key < kCached; ++key) {
        std::copy_n(&rows[key * kDim], kDim, &pool[(table[key / size] * size + key % size) * kDim]);
      }
      return pool;
    };
    const auto fresh = [&](const Floats& rows) {
      return Tensor::contiguous(&rows[kCached * kDim], DType::kFloat32, {1, kFresh, 1, kDim});
    };

    Floats k = paged(call.k);
    Floats v = paged(call.v);
    AttentionOptions options = call.options;
    options.cache = {out(k, {pages, size, 1, kDim}), out(v, {pages, size, 1, kDim}),
                     Tensor::contiguous(&kCached, DType::kInt64, {1}),
                     Tensor::contiguous(table.data(), DType::kInt64, {1, pages})};
    const AttentionInputs inputs{in(call.q, {1, kFresh, 4, kDim}), fresh(call.k), fresh(call.v)};
    Floats o(call.d_o.size(), NAN);
    Poisoned memory(attention_forward_workspace_bytes(inputs, options));
    attention_forward(inputs, options, {out(o, {1, kFresh, 4, kDim})}, {memory.buffer()});
    expect_close("o", o, exact.o, 2e-5);
  }
}

// The known answers for Philox4x32-7 that D. E. Shaw Research publishes with Random123.
TEST(DropoutBits, ArePhilox) {
  using Words = std::array<std::uint32_t, 4>;
  const auto philox = [](const Words& counter, std::uint64_t key) {
    std::uint64_t state[] = {key, counter[3]};
    const attention::DropoutBits bits({.state = {state, DType::kInt64, {1}}}, counter[2]);
    return bits.draw(static_cast<int>(counter[1]), 0, static_cast<int>(counter[0]));
  };
  EXPECT_EQ(philox({}, 0), (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, ~0ULL), (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

}  // namespace
}  // namespace headwater::testing
