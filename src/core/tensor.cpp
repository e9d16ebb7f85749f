#include "headwater/tensor.h"

#include <stdexcept>

void headwater::detail::refuse_rank() {
  throw std::invalid_argument("headwater: a tensor has at most 6 dimensions");
}
