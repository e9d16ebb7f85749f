#include "cuda/tensor_map.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace headwater::cuda {
namespace {

constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // in bytes
constexpr std::int64_t kWrapStride = std::int64_t{1} << 34;   // times kRaggedRows, it is 2^64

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

// Batch rows and tokens as one axis, whose stride divides both of theirs.
struct FoldedAxis {
  std::int64_t stride, batch_step, token_step, extent;

  FoldedAxis(const View& view, const Sequences& sequences) {
    const std::int64_t batch_stride = sequences.batch > 1 ? view.stride[0] : 0;
    stride = std::gcd(batch_stride, view.stride[1]);
    batch_step = stride == 0 ? 0 : batch_stride / stride;
    token_step = stride == 0 ? 0 : view.stride[1] / stride;
    extent = (sequences.batch - 1) * batch_step + sequences.tokens * token_step + 1;
  }
};

}  // namespace

bool fits_tensor_map(const TokenView& tensor) {
  const std::int64_t limit = kStrideLimit / size_of(tensor.view.dtype);
  return tensor.vectors && std::all_of(tensor.view.stride, tensor.view.stride + 3,
                                       [&](std::int64_t stride) { return stride >= 0 && stride < limit; });
}

CUtensorMap make_tensor_map(const TokenView& tensor, const Sequences& sequences, int heads) {
  const View& view = tensor.view;
  const int size = size_of(view.dtype);
  return encode<4>(view.data, size, {tensor.dim, heads, sequences.tokens, sequences.batch},
                   {view.stride[2] * size, view.stride[1] * size, view.stride[0] * size},
                   {kBoxRowBytes / size, 1, kBoxTokens, 1});
}

bool fits_ragged_map(const TokenView& tensor, const Sequences& sequences) {
  return fits_tensor_map(tensor) && tensor.view.stride[1] * size_of(tensor.view.dtype) < kWrapStride &&
         FoldedAxis(tensor.view, sequences).extent <= std::numeric_limits<int>::max();
}

RaggedMap make_ragged_map(const TokenView& tensor, const Sequences& sequences, int heads, int box_tokens,
                          int box_heads) {
  const View& view = tensor.view;
  const int size = size_of(view.dtype);
  const FoldedAxis ends(view, sequences);
  const std::int64_t row = view.stride[1] * size;
  return {encode<5>(view.data, size, {tensor.dim, heads, kRaggedRows, ends.extent, kRaggedRows + 1},
                    {view.stride[2] * size, row, ends.stride * size, kWrapStride - row},
                    {kBoxRowBytes / size, box_heads, box_tokens, 1, 1}),
          box_tokens, box_heads, static_cast<int>(ends.batch_step), static_cast<int>(ends.token_step)};
}

}  // namespace headwater::cuda
