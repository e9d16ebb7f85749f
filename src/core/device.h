// What the checks need from the CUDA back end.
#pragma once

#include <cstddef>

#include "headwater/options.h"

namespace headwater::cuda {

// Waits for the stream, so only the checking mode may call it.
void copy_to_host(void* host, const void* source, std::size_t bytes, Device device,
                  const Execution& execution);

}  // namespace headwater::cuda
