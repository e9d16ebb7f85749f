// A [batch, time, head, dim] tensor, with what a kernel needs to move it in 16-byte pieces.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace headwater::cuda {

struct TokenView {
  View view;
  int dim = 0;
  bool vectors = false;  // every row is whole, aligned pieces

  TokenView() = default;

  TokenView(const View& tensor, int size) : view(tensor), dim(size) {
    const std::int64_t piece = 16 / size_of(view.dtype);
    vectors = reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0 && view.stride[3] == 1 &&
              dim % piece == 0 && view.stride[0] % piece == 0 && view.stride[1] % piece == 0 &&
              view.stride[2] % piece == 0;
  }

  HW_HOST_DEVICE explicit operator bool() const { return view.data != nullptr; }
};

}  // namespace headwater::cuda
