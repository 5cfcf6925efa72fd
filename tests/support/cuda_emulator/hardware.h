// csrc/cuda/hardware.cuh on a CPU. It is included first, and takes that header's guard.
//
// Where the GPU promises little, this gives the worst it may: shared memory starts as NaN, an asynchronous copy spoils
// its target at once and arrives only when it is awaited, and a misaligned access is an error.
#define UBNET_HARDWARE_CUH

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#define DEVICE inline
#define HOST_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace ubnet::gpu {

namespace emulator {
extern int thread, block;
extern char* shared;
[[noreturn]] void fail(const char* what);
void launch(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);
void load_fragments(const char* row, uint32_t* fragments, bool transpose);
void multiply_fragments(float* sum, const uint32_t* a, uint32_t b_left, uint32_t b_right, bool bfloat);

inline void check_alignment(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("a misaligned access");
}
}  // namespace emulator

inline int thread_index() { return emulator::thread; }
inline int block_index() { return emulator::block; }
inline char* shared_memory() { return emulator::shared; }
void sync_block();
float shuffle_xor(float value, int lanes);

inline float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t bits_of_float(float value) { return __builtin_bit_cast(uint32_t, value); }
float float_from_half(uint16_t bits);
uint32_t round_to_halves(float low, float high);
uint32_t round_to_bfloats(float low, float high);

template <int kBytes>
void read(const char* from, uint32_t* words) {
  emulator::check_alignment(from, kBytes);
  words[0] = 0;
  std::memcpy(words, from, kBytes);
}

template <int kBytes>
void write(char* to, const uint32_t* words) {
  emulator::check_alignment(to, kBytes);
  std::memcpy(to, words, kBytes);
}

template <int kBytes>
void stream(const char* from, uint32_t* words) {
  read<kBytes>(from, words);
}

void copy_async(char* to, const char* from, bool present);
void commit_copies();
void await_copies(int pending);

template <int kPending>
void await_copies() {
  await_copies(kPending);
}

template <bool kTranspose>
void load_fragments(const char* row, uint32_t (&fragments)[4]) {
  emulator::load_fragments(row, fragments, kTranspose);
}

template <bool kBfloat>
void multiply_fragments(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
  emulator::multiply_fragments(sum, a, b_left, b_right, kBfloat);
}

struct OnDevice {
  explicit OnDevice(int) {}
};

template <class Kernel>
void check_runnable(Kernel) {}

template <class Argument>
void launch_kernel(void (*kernel)(Argument), int blocks, int threads, int shared_bytes, uintptr_t, Argument argument) {
  emulator::launch(blocks, threads, shared_bytes, [&] { kernel(argument); });
}

}  // namespace ubnet::gpu
