// A job is a struct with its arguments, `blocks()`, `shared_bytes()` and `run(block)`. Jobs that do not depend on each
// other share a launch, each taking a range of its blocks: that saves launches, and small jobs fill each other's gaps.
#pragma once

#include <algorithm>
#include <climits>

#include "hardware.cuh"

namespace ubnet::gpu {

constexpr int kLanes = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;

template <class Int>
HOST_DEVICE constexpr Int ceil_div(Int value, int64_t by) {
  return (value + Int(by) - 1) / Int(by);
}

template <class Int>
HOST_DEVICE constexpr Int round_up(Int value, int to) {
  return ceil_div(value, to) * to;
}

HOST_DEVICE constexpr int at_most(int limit, int64_t value) { return value < limit ? int(value) : limit; }

// Every lane gets the sum over the lanes whose index differs from its own only in the bits from `first` below `end`.
DEVICE float sum_lanes(float value, int first = 1, int end = kLanes) {
  for (int bit = first; bit < end; bit *= 2) value += shuffle_xor(value, bit);
  return value;
}

// Every thread gets the block's sum. `scratch` is shared memory for kWarps values.
DEVICE float sum_block(float value, float* scratch) {
  value = sum_lanes(value);
  if (thread_index() % kLanes == 0) scratch[thread_index() / kLanes] = value;
  sync_block();
  value = 0;
  for (int warp = 0; warp < kWarps; ++warp) value += scratch[warp];
  sync_block();
  return value;
}

// A launch has 4 KB for its arguments. More levels than this take more launches.
constexpr int kLevelsPerLaunch = 8;

// A job for each of several levels, as one.
template <class Job>
class EachLevel {
 public:
  void add(const Job& job) {
    ends_[count_] = blocks() + job.blocks();
    shared_bytes_ = std::max(shared_bytes_, job.shared_bytes());
    jobs_[count_++] = job;
  }

  int64_t blocks() const { return count_ ? ends_[count_ - 1] : 0; }
  int shared_bytes() const { return shared_bytes_; }

  DEVICE void run(int block) const {
    int index = 0, first = 0;
    while (block >= ends_[index]) first = int(ends_[index++]);
    jobs_[index].run(block - first);
  }

 private:
  Job jobs_[kLevelsPerLaunch];
  int64_t ends_[kLevelsPerLaunch];
  int count_ = 0, shared_bytes_ = 0;
};

// A job that a launch may go without.
template <class Job>
class Optional {
 public:
  Optional() = default;
  Optional(const Job& job) : job_(job), present_(true) {}

  int64_t blocks() const { return present_ ? job_.blocks() : 0; }
  int shared_bytes() const { return present_ ? job_.shared_bytes() : 0; }
  DEVICE void run(int block) const { job_.run(block); }

 private:
  Job job_{};
  bool present_ = false;
};

// The jobs of a launch.
template <class... All>
struct Jobs {
  DEVICE void run(int) const {}
};

template <class Job, class... Rest>
struct Jobs<Job, Rest...> {
  explicit Jobs(const Job& job, const Rest&... rest) : blocks(job.blocks()), job(job), rest(rest...) {}

  DEVICE void run(int block) const { block < blocks ? job.run(block) : rest.run(block - int(blocks)); }

  int64_t blocks;
  Job job;
  Jobs<Rest...> rest;
};

// kResident, the blocks that a multiprocessor must be able to hold at once, sets the budget of registers.
template <int kResident, class... All>
__global__ void __launch_bounds__(kThreads, kResident) run_jobs(const __grid_constant__ Jobs<All...> jobs) {
  jobs.run(block_index());
}

template <int kResident = 4, class... All>
void launch(uintptr_t stream, const All&... jobs) {
  static_assert(sizeof(Jobs<All...>) <= 4096);
  const int64_t blocks = (jobs.blocks() + ...);
  if (blocks == 0) return;
  if (blocks > INT_MAX) throw std::length_error("the batch needs more blocks than one CUDA launch can have");
  const int shared_bytes = std::max({jobs.shared_bytes()...});
  launch_kernel(run_jobs<kResident, All...>, int(blocks), kThreads, shared_bytes, stream, Jobs<All...>(jobs...));
}

}  // namespace ubnet::gpu
