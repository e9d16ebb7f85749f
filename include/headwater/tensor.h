// Non-owning strided views: how every tensor reaches the library.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

namespace headwater {

enum class DType : std::uint8_t { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

inline constexpr int kMaxRank = 6;

namespace detail {
// Throws std::invalid_argument. Its header would add a second to the build of every kernel's file.
[[noreturn]] void refuse_rank();
}  // namespace detail

// Strides count elements. An input may have any strides, zero included; no two elements of an output may
// share an address.
template <typename Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  // A dense, row-major tensor.
  static BasicTensor contiguous(Void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                                Device device = {}) {
    if (shape.size() > kMaxRank) detail::refuse_rank();
    BasicTensor tensor{data, dtype, device, static_cast<int>(shape.size())};
    std::int64_t stride = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape.begin()[axis];
      tensor.strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
    return tensor;
  }

  // A result can be passed on as an input.
  template <typename ConstVoid>  // NOLINTNEXTLINE(google-explicit-constructor)
  requires(std::is_same_v<ConstVoid, const void> && !std::is_const_v<Void>) operator BasicTensor<ConstVoid>()
      const {
    return {data, dtype, device, rank, shape, strides};
  }
};

using Tensor = BasicTensor<const void>;
using MutableTensor = BasicTensor<void>;

// Raw memory on the device of the call's tensors, aligned to kBufferAlignment.
struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;
};

inline constexpr std::size_t kBufferAlignment = 64;

}  // namespace headwater
