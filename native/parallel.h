// Runs numbered tasks on a thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxq {

struct Pool {
  std::int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls work(task, worker), where worker < workers.
//
// The caller works too, and waits only for tasks that are running. So a busy pool cannot deadlock
// it, and a helper that starts late finds nothing to do.
void ParallelFor(const Pool& pool, std::int64_t workers, std::int64_t tasks,
                 const std::function<void(std::int64_t, std::int64_t)>& work) noexcept;

// Whether the caller is outside the pool, with products coming in quick succession. It is then one
// thread more than there are cores, and whatever it schedules wakes a thread that spins on its
// core.
bool ShouldMoveToPool();

// Runs the rest of the caller's program in the pool.
void MoveToPool(const Pool& pool, std::function<void()> rest);

}  // namespace jaxq
