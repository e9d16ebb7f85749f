// The library's only use of threads. They are OpenMP's, and so PyTorch's when it is loaded.
#pragma once

#include <cstdint>
#include <functional>

namespace headwater::cpu {

// The most workers that parallel_for gives this many tasks. It does not follow the thread count, so scratch
// that is sized by it stays large enough when the count changes.
int max_workers(std::int64_t tasks);

// Calls body(task, worker) for each task, with worker < max_workers(tasks); a worker runs one task at a time.
// Tasks start in order, so one may wait for an earlier one.
// Tasks run with denormals flushed to zero, and each thread gets its own floating-point mode back afterwards.
// The body must not throw.
void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t, int)>& body);

}  // namespace headwater::cpu
