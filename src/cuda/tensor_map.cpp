#include "cuda/tensor_map.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace headwater::cuda {
namespace {

// Found through the runtime, so that the library does not link the driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kFirstVersion = 12000;
  void* function = nullptr;
  check(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kFirstVersion, cudaEnableDefault),
      "finding cuTensorMapEncodeTiled");
  if (function == nullptr)
    throw std::runtime_error("headwater: the CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// A thread that has not yet used the runtime has no context, and the driver wants one.
void bind_context() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaSetDevice(device), "cudaSetDevice");
}

}  // namespace

bool fits_tensor_map(const TokenView& tensor) {
  const std::int64_t limit = (std::int64_t{1} << 40) / size_of(tensor.view.dtype);
  return tensor.vectors && std::all_of(tensor.view.stride, tensor.view.stride + 3,
                                       [&](std::int64_t stride) { return stride >= 0 && stride < limit; });
}

CUtensorMap make_tensor_map(const TokenView& tensor, const Sequences& sequences, int heads) {
  static const auto encoder = find_encoder();
  const View& view = tensor.view;
  const int size = size_of(view.dtype);
  const auto bytes = [&](int axis) { return static_cast<cuuint64_t>(view.stride[axis] * size); };
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(tensor.dim), static_cast<cuuint64_t>(heads),
                                static_cast<cuuint64_t>(sequences.tokens),
                                static_cast<cuuint64_t>(sequences.batch)};
  const cuuint64_t strides[] = {bytes(2), bytes(1), bytes(0)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kBoxRowBytes / size), 1, kBoxTokens, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};

  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 4,
                   view.data, extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    bind_context();
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("headwater: cuTensorMapEncodeTiled failed with status " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace headwater::cuda
