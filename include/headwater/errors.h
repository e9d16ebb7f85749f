// What a call throws. A refused call has written nothing.
//
//   std::invalid_argument   a wrong shape, device or value
//   headwater::TypeError    a wrong dtype
//   std::runtime_error      a CUDA failure, or a back end that this build lacks
#pragma once

#include <stdexcept>

namespace headwater {

class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace headwater
