// KDA on the CPU through the public API, against its definition, on each instruction set.
#include "headwater/kda.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "cpp/isas.h"
#include "cpp/kda_definition.h"

namespace headwater::testing {
namespace {

using Floats = std::vector<float>;

HW_SUITE_ON_EACH_ISA(Kda);

// Plain calls get keys of about unit length, beta in [0, 1] and a mild decay. All values are exact in fp32.
KdaCase random_case(KdaShape shape, bool fused) {
  const auto [tokens, key_heads, heads, keys, values] = shape;
  std::mt19937 random(tokens);
  const auto uniform = [&](std::int64_t count, float low, float high) {
    Values result(count);
    std::ranges::generate(result, [&] { return std::uniform_real_distribution(low, high)(random); });
    return result;
  };
  const float reach = fused ? 2.0F : 1.5F / std::sqrt(static_cast<float>(keys));
  return {.shape = shape,
          .fused = fused,
          .q = uniform(tokens * key_heads * keys, -reach, reach),
          .k = uniform(tokens * key_heads * keys, -reach, reach),
          .v = uniform(tokens * heads * values, -2, 2),
          .g = uniform(tokens * heads * keys, fused ? -2 : -0.2F, fused ? 2 : 0),
          .beta = uniform(tokens * heads, fused ? -2 : 0, fused ? 2 : 1),
          .state = uniform(heads * keys * values, -1, 1),
          .a_log = uniform(heads, 0, 2.8F),
          .dt_bias = uniform(heads * keys, -7, -2),
          .d_o = uniform(tokens * heads * values, -2, 2),
          .d_state = uniform(heads * keys * values, -1, 1)};
}

// Aligned memory that reads as NaN until it is written.
class Poisoned {
 public:
  explicit Poisoned(std::size_t bytes) : lines_(bytes / sizeof(Line) + 1), bytes_(bytes) {
    for (Line& line : lines_) std::ranges::fill(line.values, NAN);
  }

  Buffer buffer() { return {lines_.data(), bytes_}; }

 private:
  struct alignas(kBufferAlignment) Line {
    float values[kBufferAlignment / sizeof(float)];
  };

  std::vector<Line> lines_;
  std::size_t bytes_;
};

struct Computed {
  Floats o, state, dq, dk, dv, dg, dbeta, d_state, d_a_log, d_dt_bias;

  bool operator==(const Computed&) const = default;
};

Computed compute(const KdaCase& call, bool save = true) {
  const auto [tokens, key_heads, heads, keys, values] = call.shape;
  std::vector<Floats> storage;
  const auto in = [&](const Values& from, std::initializer_list<std::int64_t> shape) {
    return Tensor::contiguous(storage.emplace_back(from.begin(), from.end()).data(), DType::kFloat32, shape);
  };
  const auto out = [](Floats& to, const Tensor& like) {
    to.assign(like.shape[0] * like.strides[0], NAN);
    return MutableTensor{to.data(), like.dtype, like.device, like.rank, like.shape, like.strides};
  };

  const KdaInputs inputs{in(call.q, {1, tokens, key_heads, keys}), in(call.k, {1, tokens, key_heads, keys}),
                         in(call.v, {1, tokens, heads, values}), in(call.g, {1, tokens, heads, keys}),
                         in(call.beta, {1, tokens, heads})};
  const Tensor state = in(call.state, {1, heads, keys, values});
  Computed got;
  KdaOptions options;
  options.initial_state = state;
  KdaGradients gradients{out(got.dq, inputs.q), out(got.dk, inputs.k),       out(got.dv, inputs.v),
                         out(got.dg, inputs.g), out(got.dbeta, inputs.beta), out(got.d_state, state)};
  if (call.fused) {
    const Tensor a_log = in(call.a_log, {heads});
    const Tensor dt_bias = in(call.dt_bias, {heads, keys});
    options.qk_l2norm = true;
    options.beta_activation = BetaActivation::kSigmoid;
    options.gate = Gate{a_log, dt_bias};
    gradients.gate = {out(got.d_a_log, a_log), out(got.d_dt_bias, dt_bias)};
  }

  Poisoned saved_memory(kda_saved_bytes(inputs, options));
  Poisoned forward_memory(kda_forward_workspace_bytes(inputs, options));
  Poisoned backward_memory(kda_backward_workspace_bytes(inputs, options, save));
  const Buffer saved = save ? saved_memory.buffer() : Buffer{};
  kda_forward(inputs, options, {out(got.o, inputs.v), out(got.state, state), saved},
              {forward_memory.buffer()});
  kda_backward(inputs, options,
               {in(call.d_o, {1, tokens, heads, values}), in(call.d_state, {1, heads, keys, values}), saved},
               gradients, {backward_memory.buffer()});
  return got;
}

double root_mean_square(const auto& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()));
}

double relative_error(const Floats& got, const Values& exact, double floor = 0.0) {
  Values difference(exact.size());
  std::ranges::transform(got, exact, difference.begin(), std::minus<>());
  return root_mean_square(difference) / std::max(root_mean_square(exact), floor);
}

void expect_outputs(const KdaCase& call, const Computed& got) {
  const KdaResults exact = define(call);
  EXPECT_LT(relative_error(got.o, exact.o), 2e-5);
  EXPECT_LT(relative_error(got.state, exact.state), 2e-5);
}

// Checks a sample of each gradient. One that all but vanishes is judged against 1% of v's.
void expect_gradients(const KdaCase& call, const Computed& got) {
  std::mt19937 random(0);
  const auto error = [&](const Floats& gradient, Values KdaCase::*input) {
    EXPECT_TRUE(std::ranges::all_of(gradient, [](float x) { return std::isfinite(x); }));
    Floats sample;
    Values exact;
    for (int i = 0; i < 32; ++i) {
      const std::size_t index = random() % gradient.size();
      sample.push_back(gradient[index]);
      exact.push_back(derivative(call, input, index));
    }
    return relative_error(sample, exact, 0.01 * root_mean_square(got.dv));
  };
  EXPECT_LT(error(got.dq, &KdaCase::q), 1e-4);
  EXPECT_LT(error(got.dk, &KdaCase::k), 1e-4);
  EXPECT_LT(error(got.dv, &KdaCase::v), 1e-4);
  EXPECT_LT(error(got.dg, &KdaCase::g), 1e-4);
  EXPECT_LT(error(got.dbeta, &KdaCase::beta), 1e-4);
  EXPECT_LT(error(got.d_state, &KdaCase::state), 1e-4);
  if (!call.fused) return;
  EXPECT_LT(error(got.d_a_log, &KdaCase::a_log), 1e-4);
  EXPECT_LT(error(got.d_dt_bias, &KdaCase::dt_bias), 1e-4);
}

void expect_right(const KdaCase& call) {
  const Computed got = compute(call);
  expect_outputs(call, got);
  expect_gradients(call, got);
}

TEST_P(Kda, LengthsAroundAStepAChunkAndASegment) {
  for (const int tokens : {1, 4, 5, 15, 16, 17, 21, 127, 128, 129, 277}) {
    SCOPED_TRACE(tokens);
    expect_right(random_case({tokens, 1, 2, 10, 7}, true));
  }
}

TEST_P(Kda, HeadSizes) {
  for (const KdaShape shape :
       {KdaShape{21, 2, 2, 1, 256}, {21, 1, 1, 256, 1}, {21, 1, 1, 48, 80}, {21, 2, 6, 17, 15}}) {
    SCOPED_TRACE(shape.keys);
    expect_right(random_case(shape, false));
  }
}

TEST_P(Kda, AnyDecay) {
  KdaCase call = random_case({50, 1, 1, 20, 12}, false);
  const Values levels{0, -0x1p-13, -1, -5, -20, -100, -1e4, -INFINITY};
  for (const double level : levels) {
    SCOPED_TRACE(level);
    std::ranges::fill(call.g, level);
    expect_right(call);
  }
  std::mt19937 random(0);
  std::ranges::generate(call.g, [&] { return random() % 4 == 0 ? levels[random() % levels.size()] : 0.0; });
  expect_right(call);
}

TEST_P(Kda, IdenticalKeys) {
  KdaCase call = random_case({150, 1, 1, 16, 8}, false);
  std::ranges::fill(call.k, 0.25);
  std::ranges::fill(call.g, 0.0);
  for (const float beta : {1.0F, 1.9F}) {
    SCOPED_TRACE(beta);
    std::ranges::fill(call.beta, beta);
    expect_right(call);
  }
}

TEST_P(Kda, DecodingInTheCallersStateGivesTheSameBitsAsInScratch) {
  for (const int tokens : {1, 3}) {
    const KdaCase call = random_case({tokens, 1, 2, 32, 48}, true);
    const Computed in_place = compute(call, false);
    expect_outputs(call, in_place);
    EXPECT_TRUE(in_place == compute(call, true));
  }
}

TEST_P(Kda, SameBitsOnAnyNumberOfThreadsWithOrWithoutSavedStates) {
  const KdaCase call = random_case({300, 2, 6, 32, 24}, true);
  const Computed first = compute(call);
  const int before = omp_get_max_threads();
  for (const int threads : {1, 2, 5}) {
    omp_set_num_threads(threads);
    EXPECT_TRUE(compute(call, true) == first) << threads;
    EXPECT_TRUE(compute(call, false) == first) << threads;
  }
  omp_set_num_threads(before);
}

}  // namespace
}  // namespace headwater::testing
