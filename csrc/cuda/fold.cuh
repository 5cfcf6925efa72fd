// Ortho-Conv followed by Ortho-Trans is linear, so it folds into one matrix a level. With Q positions and taps f:
//
//   M[c, q, d] = Σ_f Wg[c, d, f] · Ws[c, q − f + F / 2]       m[c] = b[c] · Σ_q Ws[c, q]
//   o[b, c] = (Σ_{q, d} M[c, q, d] · g[b, q, d] + m[c]) / Q
//
// Row c of M depends on row c of the weights alone. So a block has one level's channel c, in both directions, and
// there is no sum across blocks. It takes the channels d a slab at a time.
#pragma once

#include "product.cuh"

namespace ubnet::gpu {

// The three weights, or their gradients.
struct OrthoWeights {
  Planes conv;
  Array bias;
  Planes spatial;
};

// What both directions keep in shared memory: Ws[c] with zeros around it, and a slab of Wg[c] as [tap, d].
struct Filter {
  // At this size `Unfold` with the narrowest slab just fits.
  static constexpr int kMostPadded = 2000;
  static constexpr int kMostBytes = 48 * 1024;

  OrthoWeights weights;
  int levels, channels, height, width, side;

  HOST_DEVICE int positions() const { return height * width; }
  HOST_DEVICE int taps() const { return side * side; }
  HOST_DEVICE int padded_width() const { return width + side - 1; }
  HOST_DEVICE int padded_size() const { return (height + side - 1) * padded_width(); }
  HOST_DEVICE int row_length() const { return round_up(channels, kRun); }

  // The widest slab that fits, at `per_channel` values for each of its channels and `fixed` beside them.
  HOST_DEVICE int slab(int per_channel, int fixed) const {
    int slab = kTile;
    while (slab > 4 && (slab / 2 >= row_length() || (slab * per_channel + fixed) * 4 > kMostBytes)) slab /= 2;
    return slab;
  }

  // Where tap 0 at position (y, x) finds its value of Ws. Tap (i, j) finds it i rows above and j columns to the left.
  DEVICE int corner(int y, int x) const { return (y + side - 1) * padded_width() + x + side - 1; }

  // Returns this thread's share of Σ_q Ws[c, q].
  DEVICE float stage_spatial(int row, float* padded) const {
    float sum = 0;
#pragma unroll 1
    for (int index = thread_index(); index < padded_size(); index += kThreads) {
      const int y = index / padded_width() - side / 2, x = index % padded_width() - side / 2;
      const bool inside = y >= 0 && y < height && x >= 0 && x < width;
      sum += padded[index] = inside ? load(weights.spatial.at(row / channels, row % channels, y * width + x)) : 0.f;
    }
    return sum;
  }

  DEVICE void stage_conv(int row, int first, int slab, float* conv) const {
#pragma unroll 1
    for (int index = 4 * thread_index(); index < taps() * slab; index += 4 * kThreads) {
      const int d = first + index % slab;
      const Array from = weights.conv.at(row, d, index / slab);
      store(floats(conv + index), gather<4>(from, weights.conv.channel_stride, channels - d));
    }
  }
};

// M, in the products' dtype, and m.
struct Fold {
  Filter filter;
  Array folded;
  float* offsets;

  HOST_DEVICE int slab() const { return filter.slab(filter.taps(), filter.padded_size() + kWarps); }
  int64_t blocks() const { return int64_t(filter.levels) * filter.channels; }
  int shared_bytes() const { return (slab() * filter.taps() + filter.padded_size() + kWarps) * 4; }

  DEVICE void run(int row) const {
    const int slab = this->slab(), length = filter.row_length();
    float* conv = reinterpret_cast<float*>(shared_memory());
    float *padded = conv + slab * filter.taps(), *scratch = padded + filter.padded_size();

    const float bias = load(filter.weights.bias + row), spatial_share = filter.stage_spatial(row, padded);
#pragma unroll 1
    for (int first = 0; first < length; first += slab) {
      filter.stage_conv(row, first, slab, conv);
      sync_block();
#pragma unroll 1
      for (int index = 4 * thread_index(); index < filter.positions() * slab; index += 4 * kThreads) {
        const int position = index / slab, d = index % slab;
        if (first + d >= length) continue;
        const Array to = folded + ((int64_t(row) * filter.positions() + position) * length + first + d);
        store(to, convolve(conv + d, slab, padded + filter.corner(position / filter.width, position % filter.width)));
      }
      sync_block();
    }
    const float spatial_sum = sum_block(spatial_share, scratch);
    if (thread_index() == 0) offsets[row] = bias * spatial_sum;
  }

 private:
  DEVICE Run<4> convolve(const float* conv, int slab, const float* spatial) const {
    Run<4> sum{};
#pragma unroll 1
    for (int i = 0; i < filter.side; ++i, spatial -= filter.padded_width()) {
#pragma unroll 3
      for (int j = 0; j < filter.side; ++j, conv += slab) sum.add(load<4>(floats(conv)), spatial[-j]);
    }
    return sum;
  }
};

// From dM[c, q, d] = Σ_b do[b, c] · g[b, q, d] and dm[c] = Σ_b do[b, c], which both still lack the factor 1 / Q:
//
//   dWg[c, d, f] = Σ_q dM[c, q, d] · Ws[c, q − f + F / 2]                 db[c] = dm[c] · Σ_q Ws[c, q]
//   dWs[c, s] = Σ_{f, d} dM[c, s + f − F / 2, d] · Wg[c, d, f] + dm[c] · b[c]
struct Unfold {
  Filter filter;
  const float* grad_folded;
  Array grad_embedding;  // [level, image, c]
  int64_t images;
  OrthoWeights grads;

  HOST_DEVICE int per_channel() const { return filter.taps() + filter.positions(); }
  HOST_DEVICE int fixed() const { return filter.padded_size() + filter.positions() + kWarps; }
  HOST_DEVICE int slab() const { return filter.slab(per_channel(), fixed()); }
  int64_t blocks() const { return int64_t(filter.levels) * filter.channels; }
  int shared_bytes() const { return (slab() * per_channel() + fixed()) * 4; }

  DEVICE void run(int row) const {
    const int slab = this->slab(), positions = filter.positions();
    const int level = row / filter.channels, channel = row % filter.channels;
    float* conv = reinterpret_cast<float*>(shared_memory());
    float *grad = conv + slab * filter.taps(), *padded = grad + slab * positions;
    float *grad_spatial = padded + filter.padded_size(), *scratch = grad_spatial + positions;
    const float scale = 1.f / positions;

    float spatial_share = 0, offset_share = 0;
#pragma unroll 1
    for (int first = 0; first < filter.channels; first += slab) {
      fetch_grad(row, first, slab, grad);
      if (first == 0) spatial_share = filter.stage_spatial(row, padded), offset_share = sum_images(level, channel);
      filter.stage_conv(row, first, slab, conv);
      await_copies<0>();
      sync_block();
      store_grad_conv(row, first, slab, grad, padded, scale);
      add_grad_spatial(first == 0, slab, grad, conv, grad_spatial);
      sync_block();
    }
    const float bias = load(filter.weights.bias + row);
    const float spatial_sum = sum_block(spatial_share, scratch), grad_offset = sum_block(offset_share, scratch);
    if (thread_index() == 0) store(grads.bias + row, grad_offset * spatial_sum * scale);
#pragma unroll 1
    for (int position = thread_index(); position < positions; position += kThreads) {
      store(grads.spatial.at(level, channel, position), (grad_spatial[position] + grad_offset * bias) * scale);
    }
  }

 private:
  DEVICE void fetch_grad(int row, int first, int slab, float* grad) const {
    const int length = filter.row_length();
    const float* from = grad_folded + int64_t(row) * filter.positions() * length;
#pragma unroll 1
    for (int index = 4 * thread_index(); index < filter.positions() * slab; index += 4 * kThreads) {
      const int d = first + index % slab;
      copy_async(floats(grad + index).data, floats(from + (d < length ? index / slab * length + d : 0)).data,
                 d < length);
    }
    commit_copies();
  }

  DEVICE float sum_images(int level, int channel) const {
    const int length = filter.row_length();
    const Array column = grad_embedding + (level * images * length + channel);
    float sum;
    with_dtype(column.dtype, [&](auto dtype) {
      sum = sum_terms<1>(thread_index(), images, kThreads,
                         [&](int64_t image) { return Run<1>{value_at<dtype.value>(column.data, image * length)}; })[0];
    });
    return sum;
  }

  DEVICE void store_grad_conv(int row, int first, int slab, const float* grad, const float* padded, float scale) const {
#pragma unroll 1
    for (int index = 4 * thread_index(); index < filter.taps() * slab; index += 4 * kThreads) {
      const int tap = index / slab, d = index % slab;
      const float* spatial = padded + filter.corner(-(tap / filter.side), -(tap % filter.side));
      const float* term = grad + d;
      Run<4> sum{};
#pragma unroll 1
      for (int y = 0; y < filter.height; ++y, spatial += filter.padded_width()) {
        Run<4> line{};
#pragma unroll 4
        for (int x = 0; x < filter.width; ++x, term += slab) line.add(load<4>(floats(term)), spatial[x]);
        sum.add(line);
      }
      scatter(grads.conv.at(row, first + d, tap), grads.conv.channel_stride, filter.channels - first - d, sum * scale);
    }
  }

  // The lanes that share a position have four channels each.
  DEVICE void add_grad_spatial(bool fresh, int slab, const float* grad, const float* conv, float* grad_spatial) const {
    const int lanes = slab / 4, d = thread_index() % lanes * 4, half = filter.side / 2;
#pragma unroll 1
    for (int first = 0; first < filter.positions(); first += kThreads / lanes) {
      const int position = first + thread_index() / lanes;
      const int top = position / filter.width - half, left = position % filter.width - half;
      const int i_end = at_most(filter.side, filter.height - top), j_end = at_most(filter.side, filter.width - left);
      Run<4> sum{};
#pragma unroll 1
      for (int i = top < 0 ? -top : 0; i < i_end; ++i) {
#pragma unroll 1
        for (int j = left < 0 ? -left : 0; j < j_end; ++j) {
          const Run<4> term = load<4>(floats(grad + ((top + i) * filter.width + left + j) * slab + d));
          const Run<4> weight = load<4>(floats(conv + (i * filter.side + j) * slab + d));
#pragma unroll
          for (int k = 0; k < 4; ++k) sum[k] += term[k] * weight[k];
        }
      }
      const float total = sum_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]), 1, lanes);
      if (d == 0 && position < filter.positions())
        grad_spatial[position] = fresh ? total : grad_spatial[position] + total;
    }
  }
};

}  // namespace ubnet::gpu
