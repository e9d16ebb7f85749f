#include "cuda/launch.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "headwater/runtime.h"

namespace headwater::cuda {
namespace {

constexpr int kOldestMajorVersion = 8;
constexpr int kHopperMajorVersion = 9;

#ifdef HW_PORTABLE_PTX
constexpr bool kUsesHopper = false;
#else
constexpr bool kUsesHopper = true;
#endif

struct Hardware {
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
};

std::vector<Hardware> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<Hardware> devices;
  for (int index = 0; index < count; ++index) {
    const auto attribute = [index](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, index), "querying a GPU");
      return value;
    };
    devices.push_back({attribute(cudaDevAttrComputeCapabilityMajor),
                       attribute(cudaDevAttrComputeCapabilityMinor),
                       attribute(cudaDevAttrMultiProcessorCount)});
  }
  return devices;
}

// Throws unless the device exists and can run our kernels.
const Hardware& usable_device(int index) {
  static const std::vector<Hardware> devices = query_devices();
  if (index < 0 || std::cmp_greater_equal(index, devices.size())) {
    throw std::invalid_argument("headwater: got tensors on cuda:" + std::to_string(index) +
                                ", but the number of GPUs is " + std::to_string(devices.size()));
  }
  const Hardware& device = devices[index];
  if (device.major < kOldestMajorVersion) {
    throw std::runtime_error("headwater: cuda:" + std::to_string(index) + " has compute capability " +
                             std::to_string(device.major) + "." + std::to_string(device.minor) +
                             ", but the kernels need 8.0 or later");
  }
  return device;
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "finding the current GPU");
  return index;
}

// Hopper would grant more, and so hide a launch that fails on other GPUs.
void check_portable_limit(const Launch& launch) {
  if (launch.shared_bytes <= kPortableSharedBytes || device_info(current_device()).hopper) return;
  throw std::logic_error(
      std::string("headwater: ") + launch.name + " asks for " + std::to_string(launch.shared_bytes) +
      " bytes of shared memory, but the portable path has " + std::to_string(kPortableSharedBytes));
}

// A kernel must ask before it takes more than 48 KB. Asking costs about as much as a launch, so each grant is
// remembered. It is not a stream operation, and so is legal while a graph is being captured.
void allow_shared_bytes(const void* kernel, const Launch& launch) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, std::size_t> grants;

  const std::scoped_lock lock(mutex);
  std::size_t& granted = grants[{kernel, current_device()}];
  if (launch.shared_bytes <= granted) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(launch.shared_bytes)),
        launch.name);
  granted = launch.shared_bytes;
}

// Code that the driver compiles from Ampere's PTX lacks the wait, however new the GPU.
bool can_overlap(const void* kernel, const Launch& launch) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> ptx_versions;

  const std::scoped_lock lock(mutex);
  int& version = ptx_versions[{kernel, current_device()}];
  if (version == 0) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), launch.name);
    version = attributes.ptxVersion;
  }
  return version >= 10 * kHopperMajorVersion;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the caller's next CUDA call is not blamed for it.
  throw std::runtime_error(std::string("headwater: ") + what + " failed: " + cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int index) {
  usable_device(index);
  const int current = current_device();
  if (current == index) return;
  check(cudaSetDevice(index), "selecting a GPU");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

DeviceInfo device_info(int index) {
  const Hardware& device = usable_device(index);
  return {device.multiprocessors,
          kUsesHopper && device.major == kHopperMajorVersion && settings().cuda_path != CudaPath::kPortable};
}

void launch_untyped(const void* kernel, const Launch& launch, void** arguments) {
  if (launch.blocks == 0) return;
  if (launch.blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(std::string("headwater: ") + launch.name + " would need " +
                                std::to_string(launch.blocks) +
                                " thread blocks, but a grid holds fewer than 2^31; split the call");
  }
  check_portable_limit(launch);
  if (launch.shared_bytes > 0) allow_shared_bytes(kernel, launch);
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(launch.blocks)),
                                  .blockDim = dim3(launch.threads),
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = launch.stream,
                                  .attrs = &overlap,
                                  .numAttrs = launch.overlaps && can_overlap(kernel, launch) ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), launch.name);
}

}  // namespace headwater::cuda
