// For one level, with a row r for each image and position:
//
//   z[r, c] = Σ_j T[c, j] · p[r, j] + t[c]      g = z where z > 0, and else slope · z
//   dT[c, j] = Σ_r dz[r, c] · p[r, j]           dt[c] = Σ_r dz[r, c]           dp[r, j] = Σ_c dz[r, c] · T[c, j]
//
// p, g, dz and dp are matrices of our own, in the products' dtype.
#pragma once

#include "pool.cuh"

namespace ubnet::gpu {

// From dg to dz. The slope is not negative, so g has the sign of z.
DEVICE Run<kRun> through_activation(Run<kRun> grad, const Run<kRun>& activated, float negative_slope) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) grad[i] *= activated[i] > 0 ? 1 : negative_slope;
  return grad;
}

// Pools and multiplies. A block has a patch of the map, and kTile of the channels c.
struct Trans {
  Pooler pooler;
  Matrix weight;
  Array bias;
  Matrix pooled, activated;  // each only where it has an address
  Planes output;             // likewise: g in the caller's layout
  int channels, positions;
  float negative_slope;

  int64_t blocks() const { return pooler.patches() * ceil_div(channels, kTile); }
  int shared_bytes() const {
    return Pooler::kSharedBytes + std::max(Tile::bytes(pooled.values.dtype), Sums::kParkedBytes);
  }

  DEVICE void run(int block) const {
    const Tile slab = pooler.slab();
    // While the next slab is pooled, which needs every register for loads, the sums wait in the weights' place.
    const Tile weights(shared_memory() + Pooler::kSharedBytes, slab.dtype);

    const Patch& patch = pooler.open(block, ceil_div(channels, kTile));
#pragma unroll 1
    for (int first = 0;; first += pooler.slab_width()) {
      const int width = at_most(pooler.slab_width(), pooler.channels() - first);
      pooler.pool(patch, first, width);
      const int channel = patch.reader * kTile, count = at_most(kTile, channels - channel);
      WeightShare share(weight.from(channel, first), count, width);
      Sums product(patch.positions, count);
      if (first > 0) product.resume(weights.data);
      sync_block();
      if (pooled.values.data && channel == 0) {
        store_tile(pooled.from(first_row(patch), first), slab, patch.positions, width);
      }
#pragma unroll 1
      for (int k = 0;;) {
        share.store_in(weights);
        sync_block();
        product.add(slab.from_column(k), weights, at_most(kTile, width - k));
        if ((k += kTile) >= width) break;
        share = WeightShare(weight.from(channel, first + k), count, width - k);
        sync_block();
      }
      sync_block();
      if (first + width == pooler.channels()) return activate(product.result(), patch, channel, count);
      product.park(weights.data);
    }
  }

 private:
  using Sums = Product<kAlongRows, kAlongRows>;

  DEVICE int64_t first_row(const Patch& patch) const { return patch.image * positions + patch.first_position; }

  DEVICE void activate(Tile sums, const Patch& patch, int channel, int count) const {
    const bool planar = output.values.data && output.channel_stride != 1;
    for_each_run(sums, patch.positions, count, planar, [&](int position, int column, Run<kRun> run) {
      const int c = channel + column, present = count - column;
      run.add(gather<kRun>(bias + c, 1, present));
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = i >= present ? 0.f : run[i] > 0 ? run[i] : negative_slope * run[i];
      if (activated.values.data) store(activated.at(first_row(patch) + position, c), run);
      if (output.values.data) {
        scatter(output.at(patch.image, c, patch.first_position + position), output.channel_stride, present, run);
      }
    });
  }
};

// dz of all levels from the caller's dg, where trans is a step by itself. A thread has a run of channels.
struct ActivationGrad {
  Planes grad_output;
  Array activated, grad_linear;
  int64_t images;
  int levels, channels, positions;
  float negative_slope;

  HOST_DEVICE int64_t runs() const { return images * levels * positions * ceil_div(channels, kRun); }
  int64_t blocks() const { return ceil_div(runs(), kThreads); }
  int shared_bytes() const { return 0; }

  DEVICE void run(int block) const {
    const int64_t index = int64_t(block) * kThreads + thread_index();
    if (index >= runs()) return;
    Digits<uint64_t> digits{uint64_t(index)};
    const int channel = digits.take(ceil_div(channels, kRun)) * kRun, position = digits.take(positions);
    const int64_t level = digits.rest / images, image = digits.rest - level * images;
    const Array from = grad_output.at(image, level * channels + channel, position);
    const Run<kRun> grad = gather<kRun>(from, grad_output.channel_stride, channels - channel);
    store(grad_linear + index * kRun, through_activation(grad, load<kRun>(activated + index * kRun), negative_slope));
  }
};

// Partial sums of dT and dt, [part, c, j], each over a range of the rows. Those of dt follow each row of dT.
struct TransPartials {
  static constexpr int kBiasColumns = kThreads / kTile;  // as many threads share a channel of dt

  float* values;
  int channels, width;
  Split split;

  HOST_DEVICE int bias_column() const { return round_up(width, kRun); }
  HOST_DEVICE int64_t stride() const { return bias_column() + kBiasColumns; }
  HOST_DEVICE float* row(int64_t part, int channel) const { return values + (part * channels + channel) * stride(); }
};

// A block has a tile of one part.
struct TransWeightGrad {
  Matrix grad_linear, pooled;
  int64_t rows;
  TransPartials partials;

  int64_t blocks() const {
    return int64_t(partials.split.parts) * ceil_div(partials.channels, kTile) * ceil_div(partials.width, kTile);
  }
  int shared_bytes() const { return multiply_bytes(pooled.values.dtype); }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int column = digits.take(ceil_div(partials.width, kTile)) * kTile;
    const int channel = digits.take(ceil_div(partials.channels, kTile)) * kTile, part = digits.rest;
    const int columns = at_most(kTile, partials.width - column), count = at_most(kTile, partials.channels - channel);
    const int64_t first = part * partials.split.length;

    constexpr int kRows = kTile / TransPartials::kBiasColumns;
    const int own_channel = thread_index() % kTile, own_quarter = thread_index() / kTile;
    float bias = 0;
    const auto add_to_bias = [&](Tile tile) {
      if (column != 0) return;
      const char* top = tile.at(own_quarter * kRows, own_channel).data;
      with_dtype(tile.dtype, [&](auto dtype) {
        float sum = 0;
#pragma unroll
        for (int row = 0; row < kRows; ++row) sum += value_at<dtype.value>(top + row * tile.pitch, 0);
        bias += sum;
      });
    };
    const int depth = at_most(int(partials.split.length), rows - first);
    const Tile sums = multiply<kDownColumns, kDownColumns>(grad_linear.from(first, channel), pooled.from(first, column),
                                                           count, columns, depth, add_to_bias);
    store_tile({floats(partials.row(part, channel) + column), partials.stride()}, sums, count, columns);
    if (column == 0 && own_channel < count) {
      partials.row(part, channel + own_channel)[partials.bias_column() + own_quarter] = bias;
    }
  }
};

// Adds the parts up. A thread has four columns of a row of dT, or that row's dt.
struct SumTransPartials {
  static constexpr int kColumns = TransPartials::kBiasColumns;

  TransPartials partials;
  Matrix grad_weight;
  Array grad_bias;

  int64_t blocks() const { return ceil_div(partials.channels * partials.stride() / kColumns, kThreads); }
  int shared_bytes() const { return 0; }

  DEVICE void run(int block) const {
    Digits<uint64_t> digits{uint64_t(block) * kThreads + thread_index()};
    const int column = digits.take(int(partials.stride() / kColumns)) * kColumns, channel = int(digits.rest);
    if (channel >= partials.channels) return;
    const Run<kColumns> sum = sum_terms<kColumns>(0, partials.split.parts, 1, [&](int64_t part) {
      return load<kColumns>(floats(partials.row(part, channel) + column));
    });
    if (column == partials.bias_column()) {
      store(grad_bias + channel, (sum[0] + sum[1]) + (sum[2] + sum[3]));
    } else {
      scatter(grad_weight.at(channel, column), 1, partials.width - column, sum);
    }
  }
};

// dp. A block has a tile of it.
struct PooledGrad {
  Matrix grad_linear, weight, grad_pooled;
  int64_t rows;
  int channels, width;

  int64_t blocks() const { return ceil_div(rows, kTile) * ceil_div(width, kTile); }
  int shared_bytes() const { return 2 * Tile::bytes(grad_linear.values.dtype); }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int column = digits.take(ceil_div(width, kTile)) * kTile, columns = at_most(kTile, width - column);
    const int64_t row = int64_t(digits.rest) * kTile;
    const int count = at_most(kTile, rows - row);
    const Tile grads(shared_memory(), grad_linear.values.dtype), weights(grads.end(), grads.dtype);
    Product<kAlongRows, kDownColumns> product(count, columns);
#pragma unroll 1
    for (int k = 0; k < channels; k += kTile) {
      grads.fetch(grad_linear.from(row, k), count, channels - k);
      commit_copies();
      WeightShare(weight.from(k, column), channels - k, columns).store_in(weights);
      await_copies<0>();
      sync_block();
      product.add(grads, weights, at_most(kTile, channels - k));
      sync_block();
    }
    store_tile(grad_pooled.from(row, column), product.result(), count, columns);
  }
};

}  // namespace ubnet::gpu
