// Sharing work among torch's threads.
#pragma once

#include "problem.h"

namespace mixedq {
namespace {

constexpr int64_t kMostThreads = 256;

// Run `work(item)` for each of `count` items, on as many threads as have `grain` items each. A thread takes a run
// of neighbours, which it can prefetch, and then helps the next thread, so that one slow core holds up no others.
template <class Work>
Status for_each_item(const Runtime& runtime, int64_t count, int64_t grain, Work work) {
  const int64_t num_runs = smaller(smaller(runtime.num_threads, kMostThreads), count / grain);
  if (num_runs <= 1) {
    for (int64_t item = 0; item < count; ++item) work(item);
    return kOk;
  }
  struct alignas(64) Run {
    int64_t next, end;
  } runs[kMostThreads];
  for (int64_t run = 0; run < num_runs; ++run) runs[run] = {count * run / num_runs, count * (run + 1) / num_runs};
  auto take_runs = [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number <= end; ++number) {
      Run& run = runs[number % num_runs];
      for (int64_t item; (item = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED)) < run.end;) work(item);
    }
  };
  const Task task = [](int64_t begin, int64_t end, void* take) {
    (*static_cast<decltype(take_runs)*>(take))(begin, end);
  };
  return runtime.parallel_for(0, num_runs, 1, task, &take_runs) ? kPoolFailed : kOk;
}

}  // namespace
}  // namespace mixedq
