// The host side of a launch: the device, its limits, and errors.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "headwater/options.h"

namespace headwater::cuda {

// Throws std::runtime_error, naming `what`, unless the status is success.
void check(cudaError_t status, const char* what);

// Makes a device current for a scope. Throws if it is too old for the kernels.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;  // -1 if the device was current already
};

// The most shared memory that a block can have on every supported GPU.
inline constexpr std::size_t kPortableSharedBytes = std::size_t{99} << 10;
inline constexpr std::size_t kHopperSharedBytes = std::size_t{227} << 10;

struct DeviceInfo {
  int multiprocessors = 0;
  bool hopper = false;
};

// The device as the settings let kernels see it: forcing the portable path hides Hopper's features.
DeviceInfo device_info(int index);

struct Launch {
  const char* name = "";
  std::int64_t blocks = 0;  // along x, the only axis that is not capped at 65535
  int threads = 0;
  std::size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
  // It may start before the previous kernel ends, which hides the launch. It must then call
  // wait_for_previous_kernel() before it ends, or touches memory that the previous kernel may use.
  bool overlaps = false;
};

inline cudaStream_t stream_of(const Execution& execution) {
  return static_cast<cudaStream_t>(execution.stream);
}

void launch_untyped(const void* kernel, const Launch& launch, void** arguments);

// Launches on the current device, and throws if that fails. An empty grid is no launch.
template <typename... Params>
void launch(void (*kernel)(Params...), const Launch& launch, const std::type_identity_t<Params>&... params) {
  void* arguments[] = {const_cast<Params*>(&params)...};
  launch_untyped(reinterpret_cast<const void*>(kernel), launch, arguments);
}

}  // namespace headwater::cuda
