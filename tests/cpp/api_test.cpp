// The public C++ API as an embedding runtime uses it: its own memory, and no header from src/.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "headwater/kda.h"
#include "headwater/kda_gate.h"
#include "headwater/runtime.h"

namespace headwater {
namespace {

constexpr int kTokens = 70;
constexpr int kKeys = 12;
constexpr int kValues = 5;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A dense fp32 tensor that starts as NaN.
class Array {
 public:
  Array(std::initializer_list<std::int64_t> shape)
      : layout_(MutableTensor::contiguous(nullptr, DType::kFloat32, shape)),
        values_(layout_.shape[0] * layout_.strides[0], kNan) {}

  MutableTensor view() {
    MutableTensor tensor = layout_;
    tensor.data = values_.data();
    return tensor;
  }

  std::vector<float>& values() { return values_; }
  float& operator[](int index) { return values_.at(index); }

 private:
  MutableTensor layout_;
  std::vector<float> values_;
};

class Memory {
 public:
  explicit Memory(std::size_t bytes) : lines_(bytes / kBufferAlignment + 2), bytes_(bytes) {}
  Buffer buffer() { return {lines_.data(), bytes_}; }

 private:
  struct alignas(kBufferAlignment) Line {
    std::array<std::byte, kBufferAlignment> bytes;
  };
  std::vector<Line> lines_;
  std::size_t bytes_;
};

// One sequence and one head.
struct Operands {
  Array q{1, kTokens, 1, kKeys};
  Array k{1, kTokens, 1, kKeys};
  Array v{1, kTokens, 1, kValues};
  Array g{1, kTokens, 1, kKeys};
  Array beta{1, kTokens, 1};
  Array state{1, 1, kKeys, kValues};

  std::array<Array*, 6> all() { return {&q, &k, &v, &g, &beta, &state}; }
};

template <typename Error, typename Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "not refused";
}

void expect_near(Array& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.values().size(), expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(actual.values()[i], expected[i], 2e-6) << i;
}

class KdaApi : public testing::Test {
 protected:
  struct Exact {
    std::vector<double> o, state;
  };

  KdaApi() {
    for (Array* array : {&x.q, &x.k, &x.v, &x.state, &d_o}) draw(*array, -0.4F, 0.4F);
    draw(x.g, -0.2F, 0.0F);
    draw(x.beta, 0.0F, 1.0F);
    options.initial_state = x.state.view();
  }

  void draw(Array& array, float low, float high) {
    std::ranges::generate(array.values(), [&] { return std::uniform_real_distribution(low, high)(random); });
  }

  Exact definition() {
    Exact exact{{}, {x.state.values().begin(), x.state.values().end()}};
    for (int t = 0; t < kTokens; ++t) {
      for (int j = 0; j < kValues; ++j) {
        double error = x.v[t * kValues + j];
        for (int i = 0; i < kKeys; ++i) {
          exact.state[i * kValues + j] *= std::exp(double{x.g[t * kKeys + i]});
          error -= exact.state[i * kValues + j] * x.k[t * kKeys + i];
        }
        double sum = 0;
        for (int i = 0; i < kKeys; ++i) {
          exact.state[i * kValues + j] += error * x.beta[t] * x.k[t * kKeys + i];
          sum += exact.state[i * kValues + j] * x.q[t * kKeys + i];
        }
        exact.o.push_back(sum / std::sqrt(kKeys));
      }
    }
    return exact;
  }

  // The slope of sum(o * d_o) along one element of an input, by central differences.
  double slope(float& element) {
    const float middle = element;
    std::array<double, 2> loss{};
    const std::array<float, 2> ends = {middle - 1e-4F, middle + 1e-4F};
    for (int side = 0; side < 2; ++side) {
      element = ends[side];
      const Exact exact = definition();
      for (int i = 0; i < kTokens * kValues; ++i) loss[side] += exact.o[i] * d_o[i];
    }
    element = middle;
    return (loss[1] - loss[0]) / (ends[1] - ends[0]);
  }

  void forward(const KdaOutputs& outputs) {
    Memory workspace(kda_forward_workspace_bytes(inputs, options));
    kda_forward(inputs, options, outputs, {workspace.buffer()});
  }

  Operands backward(Buffer saved) {
    Operands d;
    Memory workspace(kda_backward_workspace_bytes(inputs, options, saved.bytes > 0));
    kda_backward(inputs, options, {.o = d_o.view(), .saved = saved},
                 {d.q.view(), d.k.view(), d.v.view(), d.g.view(), d.beta.view(), d.state.view()},
                 {workspace.buffer()});
    return d;
  }

  std::string forward_refusal(const KdaOutputs& outputs) {
    return refusal<std::invalid_argument>([&] { forward(outputs); });
  }

  std::mt19937 random;
  Operands x;
  Array o{1, kTokens, 1, kValues};
  Array d_o{1, kTokens, 1, kValues};
  KdaInputs inputs{x.q.view(), x.k.view(), x.v.view(), x.g.view(), x.beta.view()};
  KdaOptions options;
};

TEST_F(KdaApi, UpdatesTheStateInPlace) {
  const Exact exact = definition();
  forward({o.view(), x.state.view()});
  expect_near(o, exact.o);
  expect_near(x.state, exact.state);
}

TEST_F(KdaApi, GradientsMatchFiniteDifferencesWithAndWithoutSavedMemory) {
  Memory saved(kda_saved_bytes(inputs, options));
  forward({.o = o.view(), .saved = saved.buffer()});
  for (const Buffer& buffer : {saved.buffer(), Buffer{}}) {
    Operands gradients = backward(buffer);
    for (std::size_t n = 0; n < x.all().size(); ++n) {
      std::vector<float>& input = x.all()[n]->values();
      for (std::size_t i = 0; i < input.size(); i += 7) {
        ASSERT_NEAR(gradients.all()[n]->values()[i], slope(input[i]), 1e-6) << "input " << n << " at " << i;
      }
    }
  }
}

TEST_F(KdaApi, WritesThroughNegativeStrides) {
  MutableTensor backwards = o.view();
  backwards.data = &o.values().back();
  for (std::int64_t& stride : backwards.strides) stride = -stride;
  forward({backwards});
  std::ranges::reverse(o.values());
  expect_near(o, definition().o);
}

TEST_F(KdaApi, SizeQueriesNeedNoMemory) {
  KdaInputs bare = inputs;
  for (Tensor* tensor : {&bare.q, &bare.k, &bare.v, &bare.g, &bare.beta}) tensor->data = nullptr;
  EXPECT_EQ(kda_saved_bytes(bare, options), kda_saved_bytes(inputs, options));
  EXPECT_EQ(kda_forward_workspace_bytes(bare, options), kda_forward_workspace_bytes(inputs, options));
  inputs = bare;
  EXPECT_EQ(forward_refusal({o.view()}), "kda: q has a null address; expected memory for its elements");
}

TEST_F(KdaApi, RefusesBadBuffers) {
  const std::size_t needed = kda_forward_workspace_bytes(inputs, options);
  Memory memory(needed);
  const auto refusal_of = [&](Buffer workspace) {
    return refusal<std::invalid_argument>([&] { kda_forward(inputs, options, {o.view()}, {workspace}); });
  };
  EXPECT_EQ(refusal_of({memory.buffer().data, 8}),
            "kda: workspace has 8 bytes; expected at least " + std::to_string(needed));
  EXPECT_EQ(refusal_of({static_cast<std::byte*>(memory.buffer().data) + 4, needed}),
            "kda: workspace is misaligned; expected a multiple of 64 bytes");
  EXPECT_EQ(forward_refusal({.o = o.view(), .saved = {memory.buffer().data, 8}}),
            "kda: saved has 8 bytes; expected at least " + std::to_string(kda_saved_bytes(inputs, options)));
}

TEST_F(KdaApi, RefusesOutputsThatOverlap) {
  EXPECT_EQ(forward_refusal({x.v.view()}), "kda: o overlaps v; expected memory of its own");

  MutableTensor transposed = x.state.view();
  transposed.strides = {0, 0, 1, kKeys};
  EXPECT_EQ(forward_refusal({o.view(), transposed}),
            "kda: final_state overlaps initial_state; expected memory of its own");

  MutableTensor broadcast = o.view();
  broadcast.strides[1] = 0;
  EXPECT_EQ(forward_refusal({broadcast}),
            "kda: o has shape [1, 70, 1, 5] and strides [350, 0, 5, 1]; "
            "expected an output whose axes do not overlap");
}

TEST_F(KdaApi, RefusesAWrongDtypeOrDevice) {
  MutableTensor wrong = o.view();
  wrong.dtype = DType::kFloat16;
  EXPECT_EQ(refusal<TypeError>([&] { forward({wrong}); }),
            "kda: o has dtype float16; expected float32, like v");
  inputs.g.device = {DeviceType::kCuda, 1};
  EXPECT_EQ(forward_refusal({o.view()}), "kda: g is on cuda:1; expected cpu, like q");
}

TEST_F(KdaApi, ARefusedCallWritesNothing) {
  const std::array<std::int32_t, 2> offsets = {0, kTokens + 1};
  options.cu_seqlens = Tensor::contiguous(offsets.data(), DType::kInt32, {2});
  const std::vector<float> state = x.state.values();
  EXPECT_EQ(forward_refusal({o.view(), x.state.view()}),
            "kda: cu_seqlens has 71 at index 1; expected 0 to 70, since offsets never fall and never pass T");
  EXPECT_EQ(x.state.values(), state);
  EXPECT_TRUE(std::ranges::all_of(o.values(), [](float value) { return std::isnan(value); }));
}

// At raw = 0 the softplus is ln 2 and its slope is 1/2.
TEST(GateApi, ForwardBackwardAndCumsum) {
  const double ln2 = std::log(2.0);
  Array raw{1, 3, 1, 1};
  Array a_log{1};
  raw.values() = {0, 0, 0};
  a_log[0] = std::log(3.0F);
  const Gate gate{.a_log = a_log.view()};

  Array out = raw;
  kda_gate_forward(raw.view(), gate, out.view(), {});
  expect_near(out, {-3 * ln2, -3 * ln2, -3 * ln2});

  kda_gate_cumsum(raw.view(), gate, {.chunk_size = 2, .scale = -1.0F}, out.view(), {});
  expect_near(out, {3 * ln2, 6 * ln2, 3 * ln2});

  Array d_out = raw;
  Array d_a_log{1};
  d_out.values() = {1, -2, 2};
  Memory workspace(kda_gate_backward_workspace_bytes(raw.view(), gate));
  const auto backward = [&](const GateGradients& gradients) {
    kda_gate_backward(raw.view(), gate, d_out.view(), out.view(), gradients, {workspace.buffer()});
  };
  backward({.a_log = d_a_log.view()});
  expect_near(out, {-1.5, 3, -3});
  expect_near(d_a_log, {-3 * ln2});
  EXPECT_EQ(refusal<std::invalid_argument>([&] { backward({.dt_bias = d_a_log.view()}); }),
            "kda_gate: dt_bias's gradient is asked for; expected a gate that has dt_bias");
}

TEST(Runtime, ForcesOnlyAnInstructionSetThatTheProcessorHas) {
  const Settings before = settings();
  for (const CpuIsa isa : {CpuIsa::kBaseline, CpuIsa::kAvx2, CpuIsa::kAvx512}) {
    if (cpu_supports(isa)) {
      set_settings({.cpu_isa = isa});
      EXPECT_EQ(active_cpu_isa(), isa);
    } else {
      EXPECT_THROW(set_settings({.cpu_isa = isa}), std::invalid_argument);
    }
  }
  set_settings(before);
}

}  // namespace
}  // namespace headwater
