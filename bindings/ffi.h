// The bridge to tvm-ffi. It uses only the C ABI, so that a build against one release loads under the others.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "headwater/options.h"
#include "headwater/tensor.h"

namespace headwater::ffi {

// Reads a call's arguments from first to last. Braced initialisers keep that order, unlike function calls.
class Arguments {
 public:
  Arguments(const char* op, std::span<const TVMFFIAny> values) : op_(op), values_(values) {}

  // A size query may also be given a shape of (dtype, device type, device index, sizes...) for a tensor.
  MutableTensor tensor(const char* name);
  std::optional<MutableTensor> optional_tensor(const char* name);
  Buffer buffer(const char* name);  // None is an empty buffer

  std::int64_t integer(const char* name);
  std::optional<std::int64_t> optional_integer(const char* name);
  bool flag(const char* name);
  float number(const char* name);
  std::optional<float> optional_number(const char* name);

  template <typename Enum>
  Enum choice(const char* name) {
    return static_cast<Enum>(integer(name));
  }

  Gate gate() {
    return {optional_tensor("A_log"), optional_tensor("dt_bias"), optional_number("lower_bound")};
  }
  GateGradients gate_gradients() {
    return {optional_tensor("A_log's gradient"), optional_tensor("dt_bias's gradient")};
  }

  // The two groups of options that python/headwater/_recurrence.py declares.
  template <typename Options>
  void fused_options(Options& options) {
    options.gate = gate();
    if (!flag("gated")) options.gate.reset();
    options.qk_l2norm = flag("qk_l2norm");
    options.beta_activation = choice<BetaActivation>("beta_activation");
  }
  template <typename Options>
  void shared_options(Options& options) {
    options.scale = optional_number("scale");
    options.state_layout = choice<StateLayout>("state_layout");
    options.reverse = flag("reverse");
  }

 private:
  const TVMFFIAny& next();
  bool skip_none();
  MutableTensor from_dlpack(const char* name, const DLTensor& source) const;
  MutableTensor from_description(const char* name, std::span<const std::int64_t> description) const;
  MutableTensor with_shape(const char* name, std::span<const std::int64_t> shape) const;

  const char* op_;
  std::span<const TVMFFIAny> values_;
};

// On PyTorch's current stream.
Execution execution_on(Device device, Buffer workspace = {});

// Every function returns an integer. One that needs a workspace takes it last. If that is too small, the
// function does nothing and returns the size that it needs; otherwise it returns 0. So a call that needs
// none, as decoding on a GPU does, crosses the bridge once.
using Function = std::size_t (*)(Arguments&);

// The one place where C++ exceptions become Python's.
int call(const char* op, Function function, std::span<const TVMFFIAny> values, TVMFFIAny* result) noexcept;

}  // namespace headwater::ffi

// `op` is the name that errors give.
#define HW_EXPORT(name, op, function)                                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, std::int32_t count, \
                                                     TVMFFIAny* result) {                                \
    return ::headwater::ffi::call(op, function, {values, static_cast<std::size_t>(count)}, result);      \
  }
