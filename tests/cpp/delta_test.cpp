// The delta-rule family on the CPU through the public API, against its definition, on each instruction set.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <thread>
#include <vector>

#include "cpp/delta_calls.h"
#include "cpp/isas.h"

namespace headwater::testing {
namespace {

HW_SUITE_ON_EACH_ISA(Delta);

void for_each_op(auto body) {
  const char* const names[] = {"kda", "gated_delta", "dplr", "rwkv7"};
  for (const Op op : {Op::kKda, Op::kGatedDelta, Op::kDplr, Op::kRwkv7}) {
    SCOPED_TRACE(names[static_cast<int>(op)]);
    body(op);
  }
}

// Plain calls get keys of about unit length, beta in [0, 1] and a mild decay. All values are exact in fp32.
// Ops without a beta neither fuse activations nor group heads.
DeltaCase random_case(Op op, DeltaShape shape, bool fused) {
  if (!has_beta(op)) shape.key_heads = shape.heads;
  const auto [tokens, key_heads, heads, keys, values] = shape;
  std::mt19937 random(tokens);
  const auto uniform = [&](std::int64_t count, float low, float high) {
    Values result(count);
    std::ranges::generate(result, [&] { return std::uniform_real_distribution(low, high)(random); });
    return result;
  };
  DeltaCase call{.op = op, .shape = shape, .fused = fused && has_beta(op)};
  const float reach = call.fused ? 2.0F : 1.5F / std::sqrt(static_cast<float>(keys));
  const std::int64_t key_elements = tokens * key_heads * keys;
  call.q = uniform(key_elements, -reach, reach);
  call.k = uniform(key_elements, -reach, reach);
  call.v = uniform(tokens * heads * values, -2, 2);
  call.g = uniform(tokens * heads * call.gate_dim(), call.fused ? -2 : -0.2F, call.fused ? 2 : 0);
  call.beta = uniform(tokens * heads, call.fused ? -2 : 0, call.fused ? 2 : 1);
  call.a = uniform(key_elements, -reach, reach);
  call.b = op == Op::kRwkv7 ? uniform(key_elements, 0, 1) : uniform(key_elements, -reach / 2, reach / 2);
  call.state = uniform(heads * keys * values, -1, 1);
  call.a_log = uniform(heads, 0, 2.8F);
  call.dt_bias = uniform(heads * call.gate_dim(), -7, -2);
  call.d_o = uniform(tokens * heads * values, -2, 2);
  call.d_state = uniform(heads * keys * values, -1, 1);
  return call;
}

double root_mean_square(const auto& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()));
}

double relative_error(const Floats& got, const Values& exact, double floor = 0.0) {
  Values difference(exact.size());
  std::ranges::transform(got, exact, difference.begin(), std::minus<>());
  return root_mean_square(difference) / std::max(root_mean_square(exact), floor);
}

void expect_outputs(const DeltaCase& call, const Computed& got) {
  const DeltaResults exact = define(call);
  EXPECT_LT(relative_error(got.o, exact.o), 2e-5);
  EXPECT_LT(relative_error(got.state, exact.state), 2e-5);
}

// The error of a sample of a gradient.
double gradient_error(const DeltaCase& call, const Floats& gradient, Values DeltaCase::*input, double floor) {
  EXPECT_TRUE(std::ranges::all_of(gradient, [](float x) { return std::isfinite(x); }));
  std::mt19937 random(0);
  Floats sample;
  Values exact;
  for (int i = 0; i < 32; ++i) {
    const std::size_t index = random() % gradient.size();
    sample.push_back(gradient[index]);
    exact.push_back(derivative(call, input, index));
  }
  return relative_error(sample, exact, floor);
}

// A gradient that all but vanishes is judged against 1% of v's.
void expect_gradients(const DeltaCase& call, const Computed& got) {
  const auto error = [&](const Floats& gradient, Values DeltaCase::*input) {
    return gradient_error(call, gradient, input, 0.01 * root_mean_square(got.dv));
  };
  EXPECT_LT(error(got.dq, &DeltaCase::q), 1e-4);
  EXPECT_LT(error(got.dk, &DeltaCase::k), 1e-4);
  EXPECT_LT(error(got.dv, &DeltaCase::v), 1e-4);
  EXPECT_LT(error(got.dg, &DeltaCase::g), 1e-4);
  EXPECT_LT(error(got.d_state, &DeltaCase::state), 1e-4);
  if (has_beta(call.op)) {
    EXPECT_LT(error(got.dbeta, &DeltaCase::beta), 1e-4);
  } else {
    EXPECT_LT(error(got.da, &DeltaCase::a), 1e-4);
    EXPECT_LT(error(got.db, &DeltaCase::b), 1e-4);
  }
  if (!call.fused) return;
  EXPECT_LT(error(got.d_a_log, &DeltaCase::a_log), 1e-4);
  EXPECT_LT(error(got.d_dt_bias, &DeltaCase::dt_bias), 1e-4);
}

void expect_right(const DeltaCase& call) {
  const Computed got = compute(call);
  expect_outputs(call, got);
  expect_gradients(call, got);
}

TEST_P(Delta, LengthsAroundAStepAChunkAndASegment) {
  for_each_op([](Op op) {
    for (const int tokens : {1, 4, 5, 15, 16, 17, 21, 127, 128, 129, 277}) {
      SCOPED_TRACE(tokens);
      expect_right(random_case(op, {tokens, 1, 2, 10, 7}, true));
    }
  });
}

TEST_P(Delta, HeadSizes) {
  for_each_op([](Op op) {
    for (const DeltaShape shape :
         {DeltaShape{21, 2, 2, 1, 256}, {21, 1, 1, 256, 1}, {21, 1, 1, 48, 80}, {21, 2, 6, 17, 15}}) {
      SCOPED_TRACE(shape.keys);
      expect_right(random_case(op, shape, false));
    }
  });
}

TEST_P(Delta, Reversed) {
  for_each_op([](Op op) {
    for (const int tokens : {3, 150}) {
      SCOPED_TRACE(tokens);
      DeltaCase call = random_case(op, {tokens, 1, 2, 16, 16}, true);
      call.reverse = true;
      expect_right(call);
    }
  });
}

TEST_P(Delta, AnyDecay) {
  for_each_op([](Op op) {
    DeltaCase call = random_case(op, {50, 1, 1, 20, 12}, false);
    const Values levels{0, -0x1p-13, -1, -5, -20, -100, -1e4, -INFINITY};
    for (const double level : levels) {
      SCOPED_TRACE(level);
      std::ranges::fill(call.g, level);
      expect_right(call);
    }
    std::mt19937 random(0);
    std::ranges::generate(call.g, [&] { return random() % 4 == 0 ? levels[random() % levels.size()] : 0.0; });
    expect_right(call);
  });
}

TEST_P(Delta, TheGradientOfASteepGateKeepsItsRelativeAccuracy) {
  for_each_op([](Op op) {
    DeltaCase call = random_case(op, {50, 1, 1, 20, 12}, false);
    std::ranges::fill(call.g, -7.0);
    EXPECT_LT(gradient_error(call, compute(call).dg, &DeltaCase::g, 0.0), 2e-5);
    std::ranges::fill(call.g, -INFINITY);
    EXPECT_EQ(root_mean_square(compute(call).dg), 0.0);
  });
}

TEST_P(Delta, IdenticalKeys) {
  for_each_op([](Op op) {
    DeltaCase call = random_case(op, {150, 1, 1, 16, 8}, false);
    std::ranges::fill(call.k, 0.25);
    std::ranges::fill(call.a, 0.25);
    std::ranges::fill(call.g, 0.0);
    for (const float beta : {1.0F, 1.9F}) {
      SCOPED_TRACE(beta);
      std::ranges::fill(call.beta, beta);
      std::ranges::fill(call.b, op == Op::kRwkv7 ? beta : -0.25 * beta);
      expect_right(call);
    }
  });
}

TEST_P(Delta, DecodingInTheCallersStateGivesTheSameBitsAsInScratch) {
  for_each_op([](Op op) {
    for (const int tokens : {1, 3}) {
      const DeltaCase call = random_case(op, {tokens, 1, 2, 32, 48}, true);
      const Computed in_place = compute(call, false);
      expect_outputs(call, in_place);
      EXPECT_TRUE(in_place == compute(call, true));
    }
  });
}

TEST_P(Delta, SameBitsOnAnyNumberOfThreadsWithOrWithoutSavedStates) {
  for_each_op([](Op op) {
    const DeltaCase call = random_case(op, {300, 2, 6, 32, 24}, true);
    const Computed first = compute(call);
    const int before = omp_get_max_threads();
    for (const int threads : {1, 2, 5}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(compute(call, true) == first) << threads;
      EXPECT_TRUE(compute(call, false) == first) << threads;
    }
    omp_set_num_threads(before);
  });
}

// Repeats each of the `rows` rows of x.
template <typename Vector>
Vector repeat(const Vector& x, std::int64_t rows, std::int64_t copies) {
  const std::int64_t size = std::ssize(x) / rows;
  Vector result;
  for (std::int64_t i = 0; i < rows * copies; ++i) {
    result.insert(result.end(), x.begin() + i / copies * size, x.begin() + (i / copies + 1) * size);
  }
  return result;
}

DeltaCase repeat_heads(DeltaCase call, std::int64_t copies) {
  for (Values* x : {&call.q, &call.k, &call.v, &call.g, &call.beta, &call.a, &call.b, &call.d_o}) {
    *x = repeat(*x, call.shape.tokens, copies);
  }
  for (Values* x : {&call.state, &call.a_log, &call.dt_bias, &call.d_state}) *x = repeat(*x, 1, copies);
  call.shape.key_heads *= copies;
  call.shape.heads *= copies;
  return call;
}

Computed repeat_heads(Computed got, std::int64_t tokens, std::int64_t copies) {
  for (Floats* x : {&got.o, &got.dq, &got.dk, &got.dv, &got.dg, &got.dbeta, &got.da, &got.db}) {
    *x = repeat(*x, tokens, copies);
  }
  for (Floats* x : {&got.state, &got.d_state, &got.d_a_log, &got.d_dt_bias}) *x = repeat(*x, 1, copies);
  return got;
}

// Heads form teams of four only when each processor has plenty. Groups of three straddle the teams.
TEST_P(Delta, HeadsInTeamsGiveTheSameBitsAsAlone) {
  const std::int64_t copies = 4 * std::int64_t{std::max(std::thread::hardware_concurrency(), 1U)};
  for_each_op([&](Op op) {
    for (const DeltaShape shape : {DeltaShape{131, 5, 5, 7, 3}, {150, 2, 6, 7, 3}, {2, 2, 6, 16, 16}}) {
      SCOPED_TRACE(shape.tokens);
      const DeltaCase few = random_case(op, shape, true);
      EXPECT_TRUE(compute(repeat_heads(few, copies), false) ==
                  repeat_heads(compute(few, false), shape.tokens, copies));
    }
  });
}

}  // namespace
}  // namespace headwater::testing
