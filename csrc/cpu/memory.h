// Working memory. No container of the standard library is used, for the reason given in pass.h.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>

#include "simd.h"

namespace ubnet::UBNET_ISA {

constexpr Index kCacheLine = 64, kPage = 4096;

inline std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

// Into the L2 cache. The address need not be valid.
UBNET_INLINE void prefetch(std::uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// For what is read once, and soon. AMD's processors then keep it out of the L3 cache, where the weights stay. Intel's
// would also keep it out of the L2 cache, and could drop it before it is read.
UBNET_INLINE void prefetch_once(std::uintptr_t address) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 0);
#endif
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
}

// glibc maps a block this large afresh each time, and faulting it in by 4 kB pages costs more than filling it.
constexpr Index kFreshlyMapped = Index{32} << 20;

inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (bytes < kFreshlyMapped) return;
  const std::uintptr_t begin = address_of(data);
  const std::uintptr_t first = (begin + kHugePage - 1) / kHugePage, last = (begin + bytes) / kHugePage;
  madvise(reinterpret_cast<void*>(first * kHugePage), (last - first) * kHugePage, MADV_HUGEPAGE);
#endif
}

// An array that starts on a cache line, and is not initialised.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : data_(static_cast<T*>(operator new(count * sizeof(T), kAlignment))) {
    prefer_huge_pages(data_, count * sizeof(T));
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, kAlignment); }

  T* data() const { return data_; }
  T& operator[](Index at) const { return data_[at]; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  T* data_;
};

// A stride of an odd number of cache lines, which keeps a column from crowding into a few sets of the cache.
constexpr Index skewed(Index columns) { return padded(columns) | kPadding; }

// Rows of floats, each padded to a multiple of kPadding.
struct Tile {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Tile from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

// A tile for each level, end to end: in memory of its own, or in `borrowed`.
class Stack {
 public:
  Stack(Index levels, Index rows, Index columns, float* borrowed = nullptr)
      : levels(levels),
        rows(rows),
        stride(padded(columns)),
        owned_(borrowed ? 0 : levels * rows * stride),
        data_(borrowed ? borrowed : owned_.data()) {}

  Tile operator[](Index level) const { return {data_ + level * rows * stride, stride}; }

  const Index levels, rows, stride;

 private:
  Buffer<float> owned_;
  float* data_;
};

}  // namespace ubnet::UBNET_ISA
