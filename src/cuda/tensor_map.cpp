#include "cuda/tensor_map.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda/launch.h"

namespace headwater::cuda {
namespace {

constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // in bytes
constexpr int kMostBoxRows = 256;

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

// The axes start with the channels. Strides are in bytes, and leave those out.
template <std::size_t kRank>
CUtensorMap encode(void* data, int element_size, const std::array<std::int64_t, kRank>& extents,
                   const std::array<std::int64_t, kRank - 1>& strides, const std::array<int, kRank>& box) {
  static const auto encoder = find_encoder();
  std::array<cuuint32_t, kRank> steps{};
  steps.fill(1);

  CUtensorMap map;
  const auto attempt = [&] {
    return encoder(&map, element_size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                   kRank, data, reinterpret_cast<const cuuint64_t*>(extents.data()),
                   reinterpret_cast<const cuuint64_t*>(strides.data()),
                   reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    bind_context();
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("headwater: cuTensorMapEncodeTiled failed with status " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

bool fits_tensor_map(const TokenView& tensor) {
  const View& view = tensor.view;
  const int size = size_of(view.dtype);
  const auto fits = [&](std::int64_t stride) { return stride >= 0 && stride < kStrideLimit / size; };
  // A ragged map's early start must still be an address.
  return tensor.vectors && std::all_of(view.stride, view.stride + 3, fits) &&
         std::cmp_less(view.stride[1] * size * kMostBoxRows, reinterpret_cast<std::uintptr_t>(view.data));
}

CUtensorMap make_tensor_map(const TokenView& tensor, const Sequences& sequences, int heads) {
  const View& view = tensor.view;
  const int size = size_of(view.dtype);
  return encode<4>(view.data, size, {tensor.dim, heads, sequences.tokens, sequences.batch},
                   {view.stride[2] * size, view.stride[1] * size, view.stride[0] * size},
                   {kBoxRowBytes / size, 1, kBoxTokens, 1});
}

RaggedMap make_ragged_map(const TokenView& tensor, const std::array<std::int64_t, 3>& shape, int box_tokens,
                          int box_heads) {
  constexpr int kSize = 2;
  const View& view = tensor.view;
  const auto [batch, tokens, heads] = shape;
  const std::int64_t step = view.stride[1] * kSize;
  return {encode<5>(view.at<std::uint16_t>(0, -box_tokens, 0), kSize,
                    {tensor.dim, heads, box_tokens, tokens + 1, batch},
                    {view.stride[2] * kSize, step, step, view.stride[0] * kSize},
                    {kBoxRowBytes / kSize, box_heads, box_tokens, 1, 1}),
          box_tokens, box_heads};
}

}  // namespace headwater::cuda
