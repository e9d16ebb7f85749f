#include "cpu/copy.h"

#include <cstring>

namespace headwater::cpu {

void clear_unused_rows(const Sequences& sequences, const View& result, int heads, int dim) {
  if (!sequences.packed()) return;
  const std::size_t element_bytes = size_of(result.dtype);
  const auto clear_tokens = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token) {
      for (int head = 0; head < heads; ++head) {
        const Slice row = token_rows(result, {0, token, 1}, head, dim);
        const int run = row.col_stride == 1 ? dim : 1;
        for (int col = 0; col < dim; col += run) std::memset(row.at(0, col), 0, run * element_bytes);
      }
    }
  };
  const Span covered = sequences.covered();
  clear_tokens(0, covered.begin);
  clear_tokens(covered.begin + covered.length, sequences.tokens);
}

}  // namespace headwater::cpu
