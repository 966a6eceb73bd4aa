#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>

#include "product.h"

namespace jaxq {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread takes longer than a small model's product, so helpers wait this long for another.
constexpr std::chrono::microseconds kPatience{100};

// XLA's threads flush subnormals, which would turn the lowest E8M0 scale into zero.
class IeeeArithmetic {
 public:
#ifdef __x86_64__  // <cfenv> also saves the x87 unit, which is slow
  IeeeArithmetic() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(0x1F80); }
  ~IeeeArithmetic() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  unsigned saved_;
#else
  IeeeArithmetic() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~IeeeArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

struct Job {
  void Drain(Index worker) {
    if (worker >= workers) return;
    IeeeArithmetic arithmetic;
    for (Index task; (task = next++) < tasks; ++done) (*work)(task, worker);
  }

  Index workers, tasks;
  const std::function<void(Index, Index)>* work;  // dangles once every task is done
  std::atomic<Index> joined{1}, next{0}, done{0};
};

// Where waiting helpers find the latest job.
struct Board {
  void Post(std::shared_ptr<Job> job) {
    {
      const std::lock_guard<std::mutex> lock(mutex);
      latest.swap(job);
    }
    ++posted;
  }
  std::shared_ptr<Job> Latest() {
    const std::lock_guard<std::mutex> lock(mutex);
    return latest;
  }

  std::mutex mutex;
  std::shared_ptr<Job> latest;
  std::atomic<Index> posted{0}, helpers{0};
};

// It is never destroyed, since a helper may still be waiting when the process exits.
Board& board = *new Board;

thread_local bool is_in_pool = false;
thread_local int quick_products = 0;  // in a row, on this thread
thread_local Clock::time_point last_product;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void Help() {
  is_in_pool = true;
  Index seen = -1;
  for (auto since = Clock::now(); seen != board.posted || Clock::now() - since < kPatience;) {
    if (seen == board.posted) {
      Pause();
      continue;
    }
    seen = board.posted;
    const std::shared_ptr<Job> job = board.Latest();
    const auto start = Clock::now();
    job->Drain(job->joined++);
    since = Clock::now();
    if (since - start > 4 * kPatience) since = start;  // among long products, XLA needs the thread
  }
  --board.helpers;
}

}  // namespace

void ParallelFor(const Pool& pool, Index workers, Index tasks,
                 const std::function<void(Index, Index)>& work) noexcept {
  const auto job = std::make_shared<Job>();
  job->workers = std::min(workers, tasks), job->tasks = tasks, job->work = &work;
  if (job->workers > 1) {
    board.Post(job);
    for (Index present = board.helpers; present < job->workers - 1; ++present) {
      ++board.helpers, pool.schedule(Help);
    }
  }
  job->Drain(0);
  while (job->done < tasks) std::this_thread::yield();
}

bool ShouldMoveToPool() {
  if (is_in_pool || !board.helpers) return false;
  const auto now = Clock::now();
  quick_products = now - last_product < 3 * kPatience ? quick_products + 1 : 0, last_product = now;
  return quick_products > 2;
}

void MoveToPool(const Pool& pool, std::function<void()> rest) {
  quick_products = 0;
  pool.schedule([rest] { is_in_pool = true, rest(); });
}

}  // namespace jaxq
