// A frozen backbone's 3×3 convolution, with a quarter of the multiplications: Winograd's F(4×4, 3×3), as in Lavin and
// Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
//
// A patch of 4×4 outputs needs 6×6 inputs. Those inputs and the kernel are each transformed to 36 values, and for each
// of the 36 the convolution is one matrix product, [patch, input channel] by [input channel, output channel]. A third
// transform takes the 36 results to the outputs.
//
// A kernel is transformed anew for each block of patches. Kept transformed, the kernels would take four times their
// memory, and would have to be read from it.
#pragma once

#include "parallel.h"
#include "product.h"

namespace ubnet::UBNET_ISA::winograd {

constexpr int kTaps = 3, kOutputs = 4, kInputs = kOutputs + kTaps - 1, kPoints = kInputs * kInputs;

// The polynomials are evaluated at 0, ±a, ±b and infinity. These round less than the usual ±1 and ±2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

// Each transform is given for one dimension, and `both_ways` applies it to the columns and then to the rows.
struct OfInputs {
  static constexpr int kFrom = kInputs, kTo = kInputs;

  static UBNET_INLINE void apply(const Vec* d, Vec* to) {
    const Vec even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const Vec even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    to[0] = d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0];
    to[1] = even_a + kA * odd_a, to[2] = even_a - kA * odd_a;
    to[3] = even_b + kB * odd_b, to[4] = even_b - kB * odd_b;
    to[5] = d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1];
  }
};

struct OfKernel {
  static constexpr int kFrom = kTaps, kTo = kInputs;

  static UBNET_INLINE void apply(const Vec* g, Vec* to) {
    const Vec even_a = g[0] + kA2 * g[2], even_b = g[0] + kB2 * g[2];
    to[0] = g[0];
    to[1] = even_a + kA * g[1], to[2] = even_a - kA * g[1];
    to[3] = even_b + kB * g[1], to[4] = even_b - kB * g[1];
    to[5] = g[2];
  }
};

// It has the denominators of the interpolation, which are usually the kernel's, because it runs least often.
struct OfProducts {
  static constexpr int kFrom = kInputs, kTo = kOutputs;

  static UBNET_INLINE void apply(const Vec* m, Vec* to) {
    constexpr float kAt0 = 1 / (kA2 * kB2), kAtA = 1 / (2 * kA2 * (kA2 - kB2)), kAtB = 1 / (2 * kB2 * (kB2 - kA2));
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    to[0] = kAt0 * m[0] + kAtA * even_a + kAtB * even_b;
    to[1] = kAtA * kA * odd_a + kAtB * kB * odd_b;
    to[2] = kAtA * kA2 * even_a + kAtB * kB2 * even_b;
    to[3] = m[5] + kAtA * kA * kA2 * odd_a + kAtB * kB * kB2 * odd_b;
  }
};

// From `get(row, column)` to `put(row, column, values)`.
template <class Transform, class Get, class Put>
UBNET_INLINE void both_ways(const Get& get, const Put& put) {
  Vec half[Transform::kTo][Transform::kFrom], from[Transform::kFrom], to[Transform::kTo];
  UBNET_UNROLL
  for (int column = 0; column < Transform::kFrom; ++column) {
    UBNET_UNROLL
    for (int row = 0; row < Transform::kFrom; ++row) from[row] = get(row, column);
    Transform::apply(from, to);
    UBNET_UNROLL
    for (int row = 0; row < Transform::kTo; ++row) half[row][column] = to[row];
  }
  UBNET_UNROLL
  for (int row = 0; row < Transform::kTo; ++row) {
    Transform::apply(half[row], to);
    UBNET_UNROLL
    for (int column = 0; column < Transform::kTo; ++column) put(row, column, to[column]);
  }
}

// A block has at most so many patches. It is multiplied by kChunk input channels and kColumns outputs at a time.
constexpr Index kPatches = 72, kColumns = 4 * kLanes;

// The transforms wait for memory unless they ask for it early: the maps by a patch, and the kernels by so many
// channels.
constexpr Index kChannelsAhead = 8;

// A matrix for each of the 36 points. They lie an odd number of cache lines apart, as a transform touches them all.
template <Index Rows, Index Columns>
struct Points {
  static constexpr Index kStride = skewed(Rows * Columns), kFloats = kPoints * kStride;

  Tile operator[](Index point) const { return {data + point * kStride, Columns}; }
  Points next(Index count = 1) const { return {data + count * kFloats}; }
  float* at(int row, int column) const { return data + (row * kInputs + column) * kStride; }
  Points from(Index row, Index column) const { return {data + row * Columns + column}; }
  Upcoming upcoming(Index point, Index rows) const {
    return {address_of(data + point * kStride), rows * Columns * Index{sizeof(float)}};
  }

  float* data;
};

using Inputs = Points<kPatches, kChunk>;
using Kernels = Points<kChunk, kColumns>;
using Results = Points<kPatches, kColumns>;

class Layer {
 public:
  explicit Layer(const Convolution& convolution)
      : c_(convolution),
        down_(ceil_div(c_.height, kOutputs)),
        across_(ceil_div(c_.width, kOutputs)),
        chunks_(ceil_div(c_.inputs, kChunk)) {}

  void run() const {
    const Index patches = c_.images * down_ * across_, blocks = ceil_div(patches, kPatches);
    // Where the blocks are too few for the threads, several tasks transform the same inputs and share the outputs.
    const Index spans = ceil_div(c_.outputs, kColumns), parts = min(spans, ceil_div(c_.threads, blocks));
    const Index floats = Kernels::kFloats + Results::kFloats + chunks_ * Inputs::kFloats;
    parallel_for(c_.threads, blocks, parts, floats, [&](Index index, Index part, float* scratch) {
      const Kernels kernels{scratch};
      const Results results{kernels.next().data};
      const Inputs inputs{results.next().data};
      const Range rows = share(patches, blocks, index), own = share(spans, parts, part);
      for (Index row = 0; row < rows.size(); ++row) read_patch(rows.begin + row, inputs.from(row, 0));
      for (Index span = own.begin; span < own.end; ++span) {
        const Range outputs = block(c_.outputs, kColumns, span);
        for (Index chunk = 0; chunk < chunks_; ++chunk) {
          const Range channels = block(c_.inputs, kChunk, chunk);
          read_kernels(channels, outputs, kernels);
          const Inputs left = inputs.next(chunk);
          for (Index point = 0; point < kPoints; ++point) {
            multiply(as_is(left[point]), kernels[point], results[point], {rows.size(), outputs.size(), channels.size()},
                     chunk > 0, left.upcoming(point + 1, rows.size()), kernels.upcoming(point + 1, kChunk));
          }
        }
        for (Index row = 0; row < rows.size(); ++row) write_patch(rows.begin + row, outputs, results.from(row, 0));
      }
    });
  }

 private:
  // Its first output.
  struct Place {
    Index y, x, pixel;
  };

  Place place_of(Index patch) const {
    const Index x = patch % across_ * kOutputs, y = patch / across_ % down_ * kOutputs;
    return {y, x, (patch / across_ / down_ * c_.height + y) * c_.width + x};
  }

  bool is_inside(Index y, Index x) const { return y >= 0 && y < c_.height && x >= 0 && x < c_.width; }

  static std::uintptr_t a_patch_on(const float* value, Index channels) {
    return address_of(value) + kOutputs * channels * sizeof(float);
  }

  void read_patch(Index patch, Inputs to) const {
    static constexpr float kZeros[kChunk] = {};
    const Place place = place_of(patch);
    const Index inputs = c_.inputs;
    for (Index chunk = 0; chunk < chunks_; ++chunk, to = to.next()) {
      const Range channels = block(inputs, kChunk, chunk);
      const float* pixels[kInputs][kInputs];
      for (int row = 0; row < kInputs; ++row) {
        for (int column = 0; column < kInputs; ++column) {
          const Index at = (place.pixel + (row - 1) * c_.width + column - 1) * inputs + channels.begin;
          pixels[row][column] = is_inside(place.y + row - 1, place.x + column - 1) ? c_.input + at : kZeros;
        }
      }
      for (Index at = 0; at < channels.size(); at += kLanes) {
        const auto get = [&](int row, int column) {
          if (column >= kInputs - kOutputs) prefetch(a_patch_on(pixels[row][column] + at, inputs));
          return load(pixels[row][column] + at);
        };
        both_ways<OfInputs>(get, [&](int row, int column, Vec values) { store(to.at(row, column) + at, values); });
      }
    }
  }

  void read_kernels(Range channels, Range outputs, Kernels to) const {
    constexpr Index kRun = kTaps * kTaps * kPadding;  // floats, for one input channel
    for (Index output = 0; output < outputs.size(); output += kPadding) {
      const float* taps = c_.weight + ((outputs.begin + output) / kPadding * c_.inputs + channels.begin) * kRun;
      for (Index channel = 0; channel < channels.size(); ++channel, taps += kRun) {
        UBNET_UNROLL
        for (Index at = 0; at < kRun; at += kPadding) {
          prefetch(address_of(taps + at) + kChannelsAhead * kRun * sizeof(float));
        }
        for (Index at = 0; at < kPadding; at += kLanes) {
          const Kernels own = to.from(channel, output + at);
          both_ways<OfKernel>([&](int row, int column) { return load(taps + (row * kTaps + column) * kPadding + at); },
                              [&](int row, int column, Vec values) { store(own.at(row, column), values); });
        }
      }
    }
  }

  void write_patch(Index patch, Range outputs, Results from) const {
    const Place place = place_of(patch);
    const Index rows = c_.height - place.y, columns = c_.width - place.x, width = c_.width, channels = c_.outputs;
    const float lowest = c_.relu ? 0 : -__builtin_inff(), *shortcut = c_.shortcut;
    float* output = c_.output;
    for (Index at = 0; at < outputs.size(); at += kLanes) {
      const Vec bias = load(c_.bias + outputs.begin + at);
      const Index first = place.pixel * channels + outputs.begin + at;
      const auto put = [&](int row, int column, Vec values) {
        if (row >= rows || column >= columns) return;
        const Index to = first + (row * width + column) * channels;
        prefetch(a_patch_on(output + to, channels));
        if (shortcut) prefetch(a_patch_on(shortcut + to, channels));
        values += shortcut ? bias + load(shortcut + to) : bias;
        store(output + to, values < lowest ? Vec{} : values);  // which keeps a NaN
      };
      both_ways<OfProducts>([&](int row, int column) { return load(from.at(row, column) + at); }, put);
    }
  }

  const Convolution& c_;
  const Index down_, across_, chunks_;
};

}  // namespace ubnet::UBNET_ISA::winograd
