// p[b, j, q] = the mean of h[b, j] over the window of position q, by PyTorch's rule for adaptive pooling.
//
// A block has one image and a patch of at most kTile positions, in all channels, so that trans needs no sum across
// blocks. It pools a slab of channels at a time into a tile [position, channel] in shared memory. Each thread loads
// straight from the map, and starts up to 128 bytes of loads before it uses the first.
#pragma once

#include <numeric>

#include "product.cuh"

namespace ubnet::gpu {

// The windows along the height or the width.
struct Axis {
  int length, size;

  DEVICE int first(int window) const { return int(int64_t(window) * length / size); }
  DEVICE int end(int window) const { return int(ceil_div(int64_t(window + 1) * length, size)); }

  // The windows that hold a pixel follow the same rule, with the two sides swapped.
  DEVICE Axis inverse() const { return {size, length}; }

  int shortest() const { return std::max(length / size, 1); }

  // The largest power of two up to `most` that every window starts and ends at a multiple of.
  int grain(int most) const { return length % size ? 1 : std::gcd(length / size, most); }
};

// A level's map, or its gradient.
struct Map {
  Array values;
  int64_t image_stride, channel_stride, y_stride, x_stride;
  int64_t images;
  int channels;
  Axis y, x;

  // How many values, up to `most`, one access can take along the dimension whose stride is 1.
  int alignment(int64_t other_stride, int most) const {
    const int64_t address = reinterpret_cast<uintptr_t>(values.data) / size_of(values.dtype);
    const int64_t bits = address | image_stride | y_stride | other_stride | most;
    return int(bits & -bits);
  }
  int vector() const { return kVectorBytes / size_of(values.dtype); }
};

struct alignas(kVectorBytes) Window {
  int64_t offset;  // in bytes, from the start of a channel
  int height, width;
  float share;  // of each pixel in the mean
};

// A block's part of a map. It lies in shared memory, so that it takes no registers from the loads.
struct Patch {
  int64_t image;
  int first_position, positions;
  int reader;  // which of the blocks that share the patch this is
  Window windows[kTile];
};

// Reads a map for the jobs that pool.
class Pooler {
 public:
  // The bytes of a slab at one position. Shorter pieces of a channels_last map would waste the memory's bandwidth.
  static constexpr int kSlabBytes = 512;
  static constexpr int kSlabTileBytes = kTile * (kSlabBytes + kVectorBytes);
  static constexpr int kSharedBytes = kSlabTileBytes + sizeof(Patch);  // the slab, then the patch

  Pooler() = default;

  Pooler(const Map& map, Dtype pooled) : map_(map), dtype_(pooled), slab_width_(kSlabBytes / size_of(pooled)) {
    const int vector = map.vector(), size = size_of(map.values.dtype);
    const int64_t area = int64_t(map.y.shortest()) * map.x.shortest();
    across_channels_ =
        map.channel_stride == 1 && map.channels % vector == 0 && map.alignment(map.x_stride, vector) == vector;
    side_ = map.x_stride == 1 ? map.x.grain(map.y.grain(map.alignment(map.channel_stride, vector))) : 1;

    const int in_flight = across_channels_ ? at_most(kRowsInFlight * kColumnsInFlight, area) * kVectorBytes
                                           : channels_in_flight(side_, size) * side_ * side_ * size;
    const int64_t wanted = int64_t(kRounds) * kThreads * in_flight / (map.channels * area * size);
    columns_ = at_most(kTile, map.x.size);
    const int most_rows = std::max(at_most(kTile, wanted) / columns_, 1);
    rows_ = columns_ < map.x.size ? 1 : ceil_div(map.y.size, ceil_div(map.y.size, most_rows));

    const int most_lanes =
        across_channels_ ? at_most(kLanes / kVectorLanes, map.x.shortest()) : at_most(kLanes, map.x.shortest() / side_);
    const int vectors = round_up(at_most(kSlabBytes, int64_t(map.channels) * size) / kVectorBytes, kVectorLanes);
    for (lane_bits_ = 0; 2 * lanes() <= most_lanes; ++lane_bits_) {
      if (across_channels_ && 2 * lanes() * vectors * rows_ * columns_ > kThreads) break;
    }
  }

  int64_t patches() const { return map_.images * ceil_div(map_.y.size, rows_) * ceil_div(map_.x.size, columns_); }
  HOST_DEVICE int channels() const { return map_.channels; }
  DEVICE int slab_width() const { return slab_width_; }
  DEVICE Tile slab() const { return {shared_memory(), dtype_, kSlabBytes}; }

  DEVICE const Patch& open(unsigned block, int readers = 1) const {
    Patch& patch = *reinterpret_cast<Patch*>(shared_memory() + kSlabTileBytes);
    Digits<unsigned> digits{block};
    const int reader = digits.take(readers);
    const int column = digits.take(ceil_div(map_.x.size, columns_)) * columns_;
    const int row = digits.take(ceil_div(map_.y.size, rows_)) * rows_;
    const int positions = at_most(rows_, map_.y.size - row) * at_most(columns_, map_.x.size - column);
    if (thread_index() < positions) {
      const int i = row + thread_index() / columns_, j = column + thread_index() % columns_;
      const int top = map_.y.first(i), left = map_.x.first(j);
      const int64_t offset = (top * map_.y_stride + left * map_.x_stride) * size_of(map_.values.dtype);
      const int height = map_.y.end(i) - top, width = map_.x.end(j) - left;
      patch.windows[thread_index()] = {offset, height, width, 1 / (float(height) * float(width))};
    }
    if (thread_index() == 0) {
      patch.image = digits.rest, patch.reader = reader;
      patch.first_position = row * map_.x.size + column, patch.positions = positions;
    }
    sync_block();
    return patch;
  }

  // Pools `count` channels from `first` into the slab, with zeros after them up to a multiple of kDepthStep.
  DEVICE void pool(const Patch& patch, int first, int count) const {
    const Array from = map_.values + (patch.image * map_.image_stride + first * map_.channel_stride);
    with_dtype(from.dtype, [&](auto dtype) {
      constexpr Dtype kDtype = dtype.value;
      if (across_channels_) return pool_vectors<kDtype>(from.data, patch, count);
      if (side_ == 1) return pool_squares<kDtype, 1>(from.data, patch, count);
      if (side_ == 2) return pool_squares<kDtype, 2>(from.data, patch, count);
      if (side_ == 4) return pool_squares<kDtype, 4>(from.data, patch, count);
      if constexpr (size_of(kDtype) == 2) pool_squares<kDtype, 8>(from.data, patch, count);
    });
  }

 private:
  // A patch is cut so that its block waits for memory about this many times. At a batch of 32 that gives an H100 a few
  // hundred blocks of like duration, and much smaller ones would read more bytes of weights than of maps.
  static constexpr int kRounds = 8;
  static constexpr int kRowsInFlight = 2, kColumnsInFlight = 4;  // of a channels_last window
  static constexpr int kVectorLanes = 8;  // neighbouring lanes that read one cache line of a pixel

  HOST_DEVICE int lanes() const { return 1 << lane_bits_; }

  // As many as 32 registers hold, with their sums.
  HOST_DEVICE static constexpr int channels_in_flight(int side, int size) {
    return side == 1 ? 16 : at_most(8, 128 / (side * side * size));
  }

  // For NCHW, and with kSide = 1 for any strides. A window is made of squares whose rows are one load each. lanes()
  // neighbouring lanes share a window's columns, in a few channels at once.
  template <Dtype kDtype, int kSide>
  DEVICE void pool_squares(const char* from, const Patch& patch, int count) const {
    constexpr int kSize = size_of(kDtype), kChannels = channels_in_flight(kSide, kSize);
    const int64_t channel_bytes = map_.channel_stride * kSize, row_bytes = map_.y_stride * kSize;
    const int64_t pixel_bytes = kSide > 1 ? kSize : map_.x_stride * kSize;
    const int lane = thread_index() & (lanes() - 1), teams = kThreads >> lane_bits_;
    const int items = round_up(count, kDepthStep) / kChannels * patch.positions;
#pragma unroll 1
    for (int first = 0, item = thread_index() >> lane_bits_; first < items; first += teams, item += teams) {
      Digits<unsigned> digits{unsigned(item)};
      const int position = digits.take(patch.positions), channel = digits.rest * kChannels;
      const Window window = patch.windows[position];
      const int present = count - channel;
      Run<kChannels> sums{};
      const char* row = from + channel * channel_bytes + window.offset;
#pragma unroll 1
      for (int y = 0; y < window.height && present > 0; y += kSide, row += kSide * row_bytes) {
#pragma unroll 1
        for (int x = lane * kSide; x < window.width; x += lanes() * kSide) {
          Packed<kDtype, kSide> squares[kChannels][kSide] = {};
          const char* square = row + x * pixel_bytes;
#pragma unroll
          for (int c = 0; c < kChannels; ++c, square += channel_bytes) {
#pragma unroll
            for (int i = 0; i < kSide; ++i) {
              if (c == 0 || c < present) stream<kSide * kSize>(square + i * row_bytes, squares[c][i].words);
            }
          }
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
#pragma unroll
            for (int i = 0; i < kSide; ++i) sums[c] += total(squares[c][i]);
          }
        }
      }
      sum_team(sums, 1, lanes());
      if (lane == 0 && item < items) store(slab().at(position, channel), sums * patch.windows[position].share);
    }
  }

  // For channels_last. A thread has one vector of channels, and lanes() threads share a window's columns.
  template <Dtype kDtype>
  DEVICE void pool_vectors(const char* from, const Patch& patch, int count) const {
    constexpr int kSize = size_of(kDtype), kChannels = kVectorBytes / kSize;
    const int64_t row_bytes = map_.y_stride * kSize, pixel_bytes = map_.x_stride * kSize;
    const int lane = thread_index() / kVectorLanes & (lanes() - 1), teams = kThreads / kVectorLanes >> lane_bits_;
    const int lines = ceil_div(count, kVectorLanes * kChannels), items = lines * patch.positions;
#pragma unroll 1
    for (int first = 0, item = thread_index() / kVectorLanes >> lane_bits_; first < items;
         first += teams, item += teams) {
      Digits<unsigned> digits{unsigned(item)};
      const int channel = (digits.take(lines) * kVectorLanes + thread_index() % kVectorLanes) * kChannels;
      const int position = at_most(patch.positions - 1, digits.rest);
      const Window window = patch.windows[position];
      Run<kChannels> sums{};
      const char* row = from + channel * kSize + window.offset;
      const int height = item < items && channel < count ? window.height : 0;
#pragma unroll 1
      for (int y = 0; y < height; y += kRowsInFlight, row += kRowsInFlight * row_bytes) {
#pragma unroll 1
        for (int x = lane; x < window.width; x += kColumnsInFlight * lanes()) {
          Packed<kDtype, kChannels> pixels[kColumnsInFlight][kRowsInFlight] = {};
          const char* column = row + x * pixel_bytes;
#pragma unroll
          for (int j = 0; j < kColumnsInFlight; ++j, column += lanes() * pixel_bytes) {
#pragma unroll
            for (int i = 0; i < kRowsInFlight; ++i) {
              if (x + j * lanes() < window.width && y + i < height) {
                stream<kVectorBytes>(column + i * row_bytes, pixels[j][i].words);
              }
            }
          }
#pragma unroll
          for (int j = 0; j < kColumnsInFlight; ++j) {
#pragma unroll
            for (int i = 0; i < kRowsInFlight; ++i) sums.add(pixels[j][i].widened());
          }
        }
      }
      sum_team(sums, kVectorLanes, kVectorLanes * lanes());
      if (lane == 0 && item < items) store(slab().at(position, channel), sums * patch.windows[position].share);
    }
  }

  template <Dtype kDtype, int N>
  DEVICE static float total(const Packed<kDtype, N>& packed) {
    float sum = packed[0];
#pragma unroll
    for (int i = 1; i < N; ++i) sum += packed[i];
    return sum;
  }

  template <int N>
  DEVICE static void sum_team(Run<N>& sums, int first_bit, int end_bit) {
#pragma unroll 1
    for (int bit = first_bit; bit < end_bit; bit *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += shuffle_xor(sums[i], bit);
    }
  }

  Map map_;
  Dtype dtype_;
  int slab_width_;
  bool across_channels_;
  int side_, lane_bits_;
  int rows_, columns_;  // of windows in a patch
};

// Pooling alone. From S to S it brings any tensor into the layout and the dtype of our own buffers.
struct Pool {
  Pooler pooler;
  Planes pooled;
  int width;  // of `pooled`: the map's channels, or in our own buffers whole runs

  int64_t blocks() const { return pooler.patches(); }
  int shared_bytes() const { return Pooler::kSharedBytes; }

  DEVICE void run(int block) const {
    const Patch& patch = pooler.open(block);
#pragma unroll 1
    for (int first = 0; first < pooler.channels(); first += pooler.slab_width()) {
      const int count = at_most(pooler.slab_width(), pooler.channels() - first);
      pooler.pool(patch, first, count);
      sync_block();
      const Planes to = pooled.from(patch.image, first, patch.first_position);
      for_each_run(pooler.slab(), patch.positions, count, to.channel_stride != 1,
                   [&](int position, int channel, Run<kRun> run) {
                     scatter(to.at(0, channel, position), to.channel_stride, width - first - channel, run);
                   });
      sync_block();
    }
  }
};

// dh[b, j, y, x] = Σ dp[b, j, q] / area(q), over the windows q that hold the pixel.
//
// A thread has kRun channels of a cell of pixels that all lie in the same windows, and so have the same gradient.
class Unpool {
 public:
  Unpool() = default;

  Unpool(const Planes& grad_pooled, const Map& grad_map) : from_(grad_pooled), to_(grad_map) {
    const bool along_x = to_.x_stride == 1 && to_.channel_stride != 1;
    cell_height_ = to_.y.grain(kCellSide);
    cell_width_ = to_.x.grain(along_x ? to_.alignment(to_.channel_stride, to_.vector()) : kCellSide);
    across_channels_ = !along_x;
    rows_ = to_.y.length / cell_height_, columns_ = to_.x.length / cell_width_;
    cells_ = to_.images * ceil_div(to_.channels, kRun) * rows_ * columns_;
  }

  int64_t blocks() const { return ceil_div(cells_, kThreads); }
  int shared_bytes() const { return 0; }

  DEVICE void run(int block) const {
    Digits<uint64_t> digits{uint64_t(block) * kThreads + thread_index()};
    if (digits.rest >= uint64_t(cells_)) return;
    const int runs = ceil_div(to_.channels, kRun);
    int channel = across_channels_ ? digits.take(runs) * kRun : 0;
    const int x = digits.take(columns_) * cell_width_, y = digits.take(rows_) * cell_height_;
    if (!across_channels_) channel = digits.take(runs) * kRun;
    const int64_t image = digits.rest;
    const int count = to_.channels - channel;

    const Run<kRun> grad = gradient(from_.from(image, channel, 0), y, x, count);
    const Array cell =
        to_.values + (image * to_.image_stride + channel * to_.channel_stride + y * to_.y_stride + x * to_.x_stride);
    if (across_channels_ || cell_width_ == 1) {
#pragma unroll 1
      for (int i = 0; i < cell_height_; ++i) {
#pragma unroll 1
        for (int j = 0; j < cell_width_; ++j) {
          scatter(cell + (i * to_.y_stride + j * to_.x_stride), to_.channel_stride, count, grad);
        }
      }
      return;
    }
    with_dtype(cell.dtype, [&](auto dtype) {
      if (cell_width_ == 2) return fill_rows<dtype.value, 2>(cell.data, grad, count);
      if (cell_width_ == 4) return fill_rows<dtype.value, 4>(cell.data, grad, count);
      if constexpr (size_of(dtype.value) == 2) fill_rows<dtype.value, 8>(cell.data, grad, count);
    });
  }

 private:
  // Enough pixels to pay for finding their windows, and few enough to leave many blocks.
  static constexpr int kCellSide = 4;

  DEVICE Run<kRun> gradient(const Planes& from, int y, int x, int count) const {
    Run<kRun> sum{};
    const int i_end = to_.y.inverse().end(y), j_first = to_.x.inverse().first(x), j_end = to_.x.inverse().end(x);
#pragma unroll 1
    for (int i = to_.y.inverse().first(y); i < i_end; ++i) {
      const int height = to_.y.end(i) - to_.y.first(i);
#pragma unroll 1
      for (int j = j_first; j < j_end; ++j) {
        const float share = 1 / (float(height) * float(to_.x.end(j) - to_.x.first(j)));
        sum.add(gather<kRun>(from.at(0, 0, i * to_.x.size + j), from.channel_stride, count), share);
      }
    }
    return sum;
  }

  template <Dtype kDtype, int kWidth>
  DEVICE void fill_rows(char* cell, const Run<kRun>& grad, int count) const {
#pragma unroll
    for (int c = 0; c < kRun; ++c) {
      Run<kWidth> row;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) row[j] = grad[c];
      const auto packed = Packed<kDtype, kWidth>::rounded(row);
#pragma unroll 1
      for (int i = 0; i < cell_height_ && c < count; ++i) {
        packed.write_to(cell + (c * to_.channel_stride + i * to_.y_stride) * size_of(kDtype));
      }
    }
  }

  Planes from_;
  Map to_;
  bool across_channels_;
  int cell_height_, cell_width_, rows_, columns_;
  int64_t cells_;
};

}  // namespace ubnet::gpu
