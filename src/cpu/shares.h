// Equal shares of a workspace, one for each worker of a parallel_for.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/workspace.h"
#include "cpu/parallel.h"

namespace headwater::cpu {

// How much take(arena, arguments...) takes.
template <typename Take, typename... Arguments>
std::size_t bytes_of(Take take, const Arguments&... arguments) {
  Arena arena;
  take(arena, arguments...);
  return arena.used();
}

class Shares {
 public:
  Shares(Arena& arena, std::int64_t tasks, std::size_t bytes_each)
      : tasks_(tasks),
        bytes_each_(bytes_each),
        base_(arena.take<std::byte>(static_cast<std::int64_t>(bytes_each) * max_workers(tasks))) {}

  // Calls body(task, arena), where the arena holds the worker's share.
  template <typename Body>
  void for_each_task(Body body) const {
    parallel_for(tasks_, [&](std::int64_t task, int worker) {
      Arena arena(base_ + worker * bytes_each_);
      body(task, arena);
    });
  }

 private:
  std::int64_t tasks_;
  std::size_t bytes_each_;
  std::byte* base_;
};

}  // namespace headwater::cpu
