// Runs a block's threads as fibers on one processor.
//
// A warp runs alone from one barrier to the next, and within it a thread runs alone until it needs the other lanes.
// So a missing barrier lets one warp get as far ahead as it can. Which gets ahead depends on `reversed`, which also
// turns round the order of the lanes and of the blocks: code without races gives the same bits either way.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include "hardware.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

// The tests reach these through ctypes.
extern "C" {
[[gnu::visibility("default")]] bool reversed = false;
[[gnu::visibility("default")]] int launches = 0;
}

namespace ubnet::gpu {
namespace emulator {

int thread, block;
char* shared;

namespace {

constexpr int kLanes = 32, kMostThreads = 256, kMostShared = 99 * 1024, kStackBytes = 64 * 1024;

enum class State { kReady, kAtWarp, kAtBarrier, kFinished };

struct Copy {
  char* to;
  const char* from;  // null for zeros
  int group;
};

struct Fiber {
  jmp_buf context;
  State state;
  std::vector<Copy> copies;
  int groups;

  // What this lane brings to an operation of the whole warp, and takes from it.
  void (*operation)(Fiber* warp);
  const char* row;
  uint32_t words[6];
  float sums[4];
  int option;
};

Fiber fibers[kMostThreads];
jmp_buf scheduler;
const std::function<void()>* current_kernel;
const char* failure;
int shared_size;

// swapcontext would make a system call each time.
[[gnu::noinline]] void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void pause(State state) {
  fibers[thread].state = state;
  jump(fibers[thread].context, scheduler);
}

void fiber_main() {
  for (pause(State::kFinished);; pause(State::kFinished)) (*current_kernel)();
}

void start_fibers() {
  static char stacks[kMostThreads][kStackBytes + 192];  // the odd size spreads their tops over the cache
  for (thread = 0; thread < kMostThreads; ++thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

int in_order(int index, int count) { return reversed ? count - 1 - index : index; }

void run_warp(Fiber* warp) {
  for (;;) {
    for (int lane = 0; lane < kLanes; ++lane) {
      thread = int(warp - fibers) + in_order(lane, kLanes);
      jump(scheduler, fibers[thread].context);
      if (failure) throw std::runtime_error(failure);
    }
    for (int lane = 1; lane < kLanes; ++lane) {
      if (warp[lane].state != warp->state ||
          (warp->state == State::kAtWarp && warp[lane].operation != warp->operation)) {
        throw std::runtime_error("the lanes of a warp wait for different things");
      }
    }
    if (warp->state != State::kAtWarp) return;
    warp->operation(warp);
  }
}

void run_block(int threads) {
  std::memset(shared, 0xff, shared_size);
  for (int index = 0; index < threads; ++index) fibers[index].copies.clear(), fibers[index].groups = 0;
  do {
    for (int warp = 0; warp < threads / kLanes; ++warp) run_warp(fibers + in_order(warp, threads / kLanes) * kLanes);
    for (int first = 0; first < threads; first += kLanes) {
      if (fibers[first].state != fibers->state)
        throw std::runtime_error("a warp has left while others wait at a barrier");
    }
  } while (fibers->state == State::kAtBarrier);
}

void with_warp(void (*operation)(Fiber*)) {
  fibers[thread].operation = operation;
  pause(State::kAtWarp);
}

void check_shared_vector(const char* address) {
  check_alignment(address, 16);
  if (address < shared || address + 16 > shared + shared_size) fail("an access outside shared memory");
}

void shuffle(Fiber* warp) {
  for (int lane = 0; lane < kLanes; ++lane) warp[lane].sums[1] = warp[lane ^ warp[lane].option].sums[0];
}

void ldmatrix(Fiber* warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t values[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(values[row], warp[8 * matrix + row].row, 16);
    const auto at = [&](int row, int column) -> uint32_t {
      return warp->option ? values[column][row] : values[row][column];
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      warp[lane].words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

void mma(Fiber* warp) {
  float a[16][16], b[16][8], sums[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int word) {
        const uint16_t bits = uint16_t(warp[lane].words[word] >> 16 * half);
        return warp->option ? float_from_bits(uint32_t(bits) << 16) : float_from_half(bits);
      };
      const int line = lane / 4, k = lane % 4 * 2 + half;
      for (int word = 0; word < 4; ++word) a[line + word % 2 * 8][k + word / 2 * 8] = value(word);
      b[k][line] = value(4), b[k + 8][line] = value(5);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) warp[lane].sums[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

uint32_t round_to_half(float value) {
  const uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (!(size < 65520)) return sign | (size != size ? 0x7fff : 0x7c00);
  const int exponent = std::max(int(bits_of_float(size) >> 23) - 127, -14);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

uint32_t round_to_bfloat(float value) {
  const uint32_t bits = bits_of_float(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

void fail(const char* what) {
  failure = what;
  _longjmp(scheduler, 1);
}

void launch(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  static bool started = false;
  const std::lock_guard lock(one_at_a_time);
  if (threads > kMostThreads || shared_bytes > kMostShared) throw std::runtime_error("a launch asks for too much");
  if (!started) start_fibers();
  started = false;  // an error leaves the fibers in the middle of a kernel
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);
  shared = memory.get(), shared_size = shared_bytes, current_kernel = &kernel, failure = nullptr;
  for (int index = 0; index < blocks; ++index) block = in_order(index, blocks), run_block(threads);
  started = true, ++launches;
}

void load_fragments(const char* row, uint32_t* fragments, bool transpose) {
  check_shared_vector(row);
  Fiber& self = fibers[thread];
  self.row = row, self.option = transpose;
  with_warp(ldmatrix);
  std::copy_n(self.words, 4, fragments);
}

void multiply_fragments(float* sum, const uint32_t* a, uint32_t b_left, uint32_t b_right, bool bfloat) {
  Fiber& self = fibers[thread];
  std::copy_n(a, 4, self.words), std::copy_n(sum, 4, self.sums);
  self.words[4] = b_left, self.words[5] = b_right, self.option = bfloat;
  with_warp(mma);
  std::copy_n(self.sums, 4, sum);
}

}  // namespace emulator

using namespace emulator;

void sync_block() { pause(State::kAtBarrier); }

float shuffle_xor(float value, int lanes) {
  Fiber& self = fibers[thread];
  self.sums[0] = value, self.option = lanes;
  with_warp(shuffle);
  return self.sums[1];
}

float float_from_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return float_from_bits(sign | 0x7f800000 | rest);
  return float_from_bits(sign | rest) * 0x1p112f;
}

uint32_t round_to_halves(float low, float high) { return round_to_half(low) | round_to_half(high) << 16; }
uint32_t round_to_bfloats(float low, float high) { return round_to_bfloat(low) | round_to_bfloat(high) << 16; }

void copy_async(char* to, const char* from, bool present) {
  check_shared_vector(to), check_alignment(from, 16);
  std::memset(to, 0xff, 16);
  fibers[thread].copies.push_back({to, present ? from : nullptr, fibers[thread].groups});
}

void commit_copies() { ++fibers[thread].groups; }

void await_copies(int pending) {
  auto& copies = fibers[thread].copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < fibers[thread].groups - pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace ubnet::gpu
