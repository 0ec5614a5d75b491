// Shares a call's work with XLA's threads.
//
// Waking a thread takes longer than many a product, so a helper lingers for the next call. The
// caller works too, and waits only for ranges that a running helper has claimed.
#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iterator>
#include <thread>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace native {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gaps within a step, and short because XLA cannot use the thread meanwhile.
constexpr auto LINGER = std::chrono::microseconds(150);
constexpr int64_t LEAST_SHARE = 8000;  // Cycles. Less work does not repay another thread.
constexpr int SEATS = 64;              // More threads than these share their seats.

// One thread's part of a job. It has a cache line of its own, since with many threads the traffic
// to a common one would take longer than a product. Others take from it once their own is done.
struct alignas(128) Share {
  std::atomic<int64_t> unclaimed{0};
  int64_t end;
};

// The fields that are not atomic, and `end`, belong to whoever has claimed a range and not yet
// counted it as done.
struct Job {
  alignas(128) std::atomic<uint64_t> posted{0};  // How many calls it has stood for.
  std::atomic<int64_t> parts{1}, grain{1};
  Work work;
  const void* context;
  alignas(128) std::atomic<int64_t> done{0};
  std::atomic<bool> taken{false};
  Share shares[SEATS];
};

constexpr int JOBS = 4;  // XLA may run several calls at once. Any more than these get no help.
Job jobs[JOBS];
std::atomic<int64_t> helpers{0};
std::atomic<uint64_t> seated{1};  // A bit for each seat that is taken. The first is the caller's.

// Every thread must treat subnormals alike. Like XLA, this flushes them.
class FlushSubnormals {
#if defined(__x86_64__)
  const unsigned before = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#else
  uint64_t before;

 public:
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(before)); }
#endif
};

// Once in `patience` turns, it lets another thread have the core.
void wait_a_little(unsigned turn, unsigned patience) {
  if ((turn + 1) % patience == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

// Ranges shrink as a share nears its end, so they are long and yet the threads end together.
void work_on(Job& job, int64_t seat) {
  const int64_t parts = job.parts.load(std::memory_order_relaxed);
  const int64_t grain = job.grain.load(std::memory_order_relaxed);
  for (int64_t i = 0; i < parts; ++i) {
    Share& share = job.shares[(seat + i) % parts];
    int64_t done = 0;
    for (int64_t left = share.unclaimed.load(std::memory_order_relaxed); left > 0;) {
      const int64_t size = std::min(left, std::max(grain, left / 2 / grain * grain));
      if (!share.unclaimed.compare_exchange_weak(left, left - size)) continue;
      job.work(job.context, share.end - left, share.end - left + size);
      done += size;
      left = share.unclaimed.load(std::memory_order_relaxed);
    }
    if (done) job.done.fetch_add(done);
  }
}

// The lowest free seat's bit, or 0 if there is none.
uint64_t take_seat() {
  uint64_t before = seated.load();
  while (!seated.compare_exchange_weak(before, before | (before + 1))) {
  }
  return ~before & (before + 1);
}

void help(void*) {
  const FlushSubnormals flush;
  const uint64_t seat = take_seat();
  uint64_t seen[JOBS] = {};
  auto busy = Clock::now();
  for (unsigned turn = 0; turn % 16 || Clock::now() - busy < LINGER; ++turn) {
    for (int i = 0; i < JOBS; ++i) {
      const uint64_t posted = jobs[i].posted.load(std::memory_order_acquire);
      if (posted == std::exchange(seen[i], posted)) continue;
      work_on(jobs[i], seat ? __builtin_ctzll(seat) : SEATS - 1);
      busy = Clock::now(), turn = 0;
    }
    wait_a_little(turn, 256);
  }
  seated &= ~seat;
  --helpers;
}

}  // namespace

void share(const Team& team, int64_t count, int64_t cost, Work work, const void* context) {
  const FlushSubnormals flush;
  const int64_t threads = std::min({team.threads, count, cost / LEAST_SHARE});
  Job* job = threads < 2 ? std::end(jobs) : jobs;
  while (job != std::end(jobs) && job->taken.exchange(true)) ++job;
  if (job == std::end(jobs)) return work(context, 0, count);

  const int64_t parts = std::min<int64_t>(threads, SEATS);
  job->work = work;
  job->context = context;
  job->parts.store(parts, std::memory_order_relaxed);
  job->grain.store(std::clamp<int64_t>(count / (6 * threads), 1, STREAMS),
                   std::memory_order_relaxed);
  job->done.store(0, std::memory_order_relaxed);
  for (int64_t i = 0; i < parts; ++i) {
    Share& share = job->shares[i];
    share.end = count * (i + 1) / parts;
    share.unclaimed.store(share.end - count * i / parts, std::memory_order_release);
  }
  job->posted.fetch_add(1, std::memory_order_release);
  for (int64_t missing = threads - 1 - helpers; missing > 0; --missing) {
    ++helpers;
    if (!team.schedule(team.pool, help)) --helpers;
  }
  work_on(*job, 0);
  // A busy process would keep the core for milliseconds, so the caller is slow to give it up.
  for (unsigned turn = 0; job->done.load(std::memory_order_acquire) < count; ++turn) {
    wait_a_little(turn, 1 << 15);
  }
  job->taken.store(false, std::memory_order_release);
}

}  // namespace native
