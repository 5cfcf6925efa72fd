// Values in memory, whose dtype is known only at run time, and in registers, where they are float32.
//
// A branch on a dtype goes the same way in every thread and stays outside the inner loops. So one kernel serves every
// mix of the maps', the weights' and the products' dtypes, where templates would make 27.
#pragma once

#include <type_traits>

#include "launch.cuh"
#include "plan.h"

namespace ubnet::gpu {

constexpr int kVectorBytes = 16;

// The values that a thread moves at once: a vector of 16-bit ones. The rows of our own buffers are multiples of it.
constexpr int kRun = 8;

HOST_DEVICE constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

template <class Action>
DEVICE void with_dtype(Dtype dtype, Action action) {
  if (dtype == Dtype::kBfloat16) {
    action(std::integral_constant<Dtype, Dtype::kBfloat16>());
  } else if (dtype == Dtype::kFloat16) {
    action(std::integral_constant<Dtype, Dtype::kFloat16>());
  } else {
    action(std::integral_constant<Dtype, Dtype::kFloat32>());
  }
}

struct Array {
  char* data;
  Dtype dtype;

  HOST_DEVICE Array operator+(int64_t values) const { return {data + values * size_of(dtype), dtype}; }
  HOST_DEVICE bool aligned(int bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }
};

HOST_DEVICE Array floats(const float* data) {
  return {reinterpret_cast<char*>(const_cast<float*>(data)), Dtype::kFloat32};
}

// A tensor [N, channels, H, W] whose last two dimensions can be walked as one.
struct Planes {
  Array values;
  int64_t outer_stride, channel_stride, position_stride;

  HOST_DEVICE Array at(int64_t outer, int64_t channel, int64_t position) const {
    return values + (outer * outer_stride + channel * channel_stride + position * position_stride);
  }
  HOST_DEVICE Planes from(int64_t outer, int64_t channel, int64_t position) const {
    return {at(outer, channel, position), outer_stride, channel_stride, position_stride};
  }
};

template <int N>
struct Run {
  float values[N];

  DEVICE float& operator[](int index) { return values[index]; }
  DEVICE float operator[](int index) const { return values[index]; }

  DEVICE void add(const Run& other, float times = 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += times * other[i];
  }
  DEVICE Run operator*(float factor) const {
    Run scaled;
#pragma unroll
    for (int i = 0; i < N; ++i) scaled[i] = factor * values[i];
    return scaled;
  }
};

// N neighbouring values as they lie in memory, aligned to their size or to a vector's.
template <Dtype kDtype, int N>
struct Packed {
  static constexpr int kBytes = N * size_of(kDtype);
  static constexpr int kPiece = at_most(kVectorBytes, kBytes);

  uint32_t words[ceil_div(kBytes, 4)];

  DEVICE static Packed read_from(const char* from) {
    Packed packed;
#pragma unroll
    for (int at = 0; at < kBytes; at += kPiece) read<kPiece>(from + at, packed.words + at / 4);
    return packed;
  }

  DEVICE void write_to(char* to) const {
#pragma unroll
    for (int at = 0; at < kBytes; at += kPiece) write<kPiece>(to + at, words + at / 4);
  }

  DEVICE static Packed rounded(const Run<N>& run) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N; i += 4 / size_of(kDtype)) {
      const float next = run[i + 1 < N ? i + 1 : i];
      if constexpr (kDtype == Dtype::kFloat32) packed.words[i] = bits_of_float(run[i]);
      if constexpr (kDtype == Dtype::kBfloat16) packed.words[i / 2] = round_to_bfloats(run[i], next);
      if constexpr (kDtype == Dtype::kFloat16) packed.words[i / 2] = round_to_halves(run[i], next);
    }
    return packed;
  }

  DEVICE float operator[](int index) const {
    const uint32_t word = words[index * size_of(kDtype) / 4];
    if (kDtype == Dtype::kFloat32) return float_from_bits(word);
    if (kDtype == Dtype::kBfloat16) return float_from_bits(index % 2 ? word & 0xffff0000 : word << 16);
    return float_from_half(static_cast<uint16_t>(index % 2 ? word >> 16 : word));
  }

  DEVICE Run<N> widened() const {
    Run<N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run[i] = (*this)[i];
    return run;
  }
};

template <Dtype kDtype>
DEVICE float value_at(const char* data, int64_t index) {
  return Packed<kDtype, 1>::read_from(data + index * size_of(kDtype))[0];
}

template <int N>
DEVICE Run<N> load(Array from) {
  Run<N> run;
  with_dtype(from.dtype, [&](auto dtype) { run = Packed<dtype.value, N>::read_from(from.data).widened(); });
  return run;
}

template <int N>
DEVICE void store(Array to, const Run<N>& run) {
  with_dtype(to.dtype, [&](auto dtype) { Packed<dtype.value, N>::rounded(run).write_to(to.data); });
}

DEVICE float load(Array from) { return load<1>(from)[0]; }
DEVICE void store(Array to, float value) { store<1>(to, {value}); }

// The first `count` of N values, `stride` apart and at any alignment. The rest are zero.
template <int N>
DEVICE Run<N> gather(Array from, int64_t stride, int count) {
  if (stride == 1 && count >= N && from.aligned(kVectorBytes)) return load<N>(from);
  Run<N> run;
  with_dtype(from.dtype, [&](auto dtype) {
#pragma unroll
    for (int i = 0; i < N; ++i) run[i] = i < count ? value_at<dtype.value>(from.data, i * stride) : 0.f;
  });
  return run;
}

template <int N>
DEVICE void scatter(Array to, int64_t stride, int count, const Run<N>& run) {
  if (stride == 1 && count >= N && to.aligned(kVectorBytes)) return store(to, run);
  with_dtype(to.dtype, [&](auto dtype) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) Packed<dtype.value, 1>::rounded({run[i]}).write_to(to.data + i * stride * size_of(dtype.value));
    }
  });
}

// The sum of term(i) for i = first, first + step, … below `end`. Eight terms load at once, and are added to each other
// before they meet the total, which also keeps long sums accurate.
template <int N, class Term>
DEVICE Run<N> sum_terms(int64_t first, int64_t end, int step, Term term) {
  Run<N> total{};
#pragma unroll 1
  for (; first < end; first += 8 * step) {
    Run<N> terms[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) terms[i] = first + i * step < end ? term(first + i * step) : Run<N>{};
#pragma unroll
    for (int i = 1; i < 8; ++i) terms[0].add(terms[i]);
    total.add(terms[0]);
  }
  return total;
}

}  // namespace ubnet::gpu
