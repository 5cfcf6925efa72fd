// The folded Ortho-Block (fold.cuh) and the classifier. With k for a position and a channel d together:
//
//   o[b, l, c] = (Σ_k M[l, c, k] · g[l, b, k] + m[l, c]) / Q        s[b, l, n] = Σ_c A[l, n, c] · o[b, l, c] + a[l, n]
//
// The result is o, or s, or the mean of s over the levels.
#pragma once

#include "fold.cuh"
#include "trans.cuh"

namespace ubnet::gpu {

struct Sizes {
  int64_t images;
  int levels, channels, positions;

  HOST_DEVICE int row_length() const { return round_up(channels, kRun); }
  HOST_DEVICE int depth() const { return positions * row_length(); }
  HOST_DEVICE int image_tiles() const { return int(ceil_div(images, kTile)); }
  HOST_DEVICE int channel_tiles() const { return ceil_div(channels, kTile); }
  HOST_DEVICE int depth_tiles() const { return ceil_div(depth(), kTile); }

  // One level of our own buffers.
  DEVICE Matrix by_image(Array values, int level, int length) const {
    return {values + level * images * length, length};
  }
  DEVICE Matrix by_channel(Array values, int level) const {
    return {values + int64_t(level) * channels * depth(), depth()};
  }
};

// A, a, and the form of the result.
struct Classifier {
  Array weight, bias;
  int classes;
  Variant variant;

  // Where an image's scores for a level lie in the result, and what each counts for there.
  DEVICE int64_t scores(int64_t image, int level, int levels) const {
    return (variant == Variant::kLogits ? image : image * levels + level) * classes;
  }
  DEVICE float share(int levels) const { return variant == Variant::kLogits ? 1.f / levels : 1.f; }
};

// Partial sums of M · g, [part, image, level, c]. A block has a tile of one level's part.
struct Readout {
  Sizes sizes;
  Array activated, folded;
  Split split;
  float* partial_sums;

  int64_t blocks() const { return int64_t(split.parts) * sizes.levels * sizes.image_tiles() * sizes.channel_tiles(); }
  int shared_bytes() const { return multiply_bytes(folded.dtype); }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int part = digits.take(split.parts), channel = digits.take(sizes.channel_tiles()) * kTile;
    const int64_t image = int64_t(digits.take(sizes.image_tiles())) * kTile, k = part * split.length;
    const int level = digits.rest, length = sizes.row_length();
    const int rows = at_most(kTile, sizes.images - image), columns = at_most(kTile, sizes.channels - channel);
    const Tile sums = multiply<kAlongRows, kAlongRows>(sizes.by_image(activated, level, sizes.depth()).from(image, k),
                                                       sizes.by_channel(folded, level).from(channel, k), rows, columns,
                                                       at_most(int(split.length), sizes.depth() - k));
    const Matrix to{floats(partial_sums), int64_t(sizes.levels) * length};
    store_tile(to.from(part * sizes.images + image, level * length + channel), sums, rows, columns);
  }
};

// Adds the parts up to o, and classifies it. A block has an image.
struct Classify {
  Sizes sizes;
  const float *partial_sums, *offsets;
  int parts;
  Classifier classifier;
  float* embedding;  // o for the classifier and its gradient, [image, level, c]
  Array output;

  int64_t blocks() const { return sizes.images; }
  int shared_bytes() const { return 0; }

  DEVICE void run(int image) const {
    const bool last = classifier.variant == Variant::kEmbedding;
    const int64_t first = int64_t(image) * sizes.levels * sizes.channels;
    embed(image, (last ? output : floats(embedding)) + first);
    if (last) return;
    sync_block();
    with_dtype(classifier.weight.dtype, [&](auto dtype) { classify<dtype.value>(image, embedding + first); });
  }

 private:
  DEVICE void embed(int image, Array to) const {
    const int length = sizes.row_length(), columns = sizes.levels * length;
#pragma unroll 1
    for (int column = 2 * thread_index(); column < columns; column += 2 * kThreads) {
      const int channel = column % length, row = column / length * sizes.channels + channel;
      Run<2> sum = gather<2>(floats(offsets + row), 1, sizes.channels - channel);
      sum.add(sum_terms<2>(0, parts, 1, [&](int64_t part) {
        return load<2>(floats(partial_sums + (part * sizes.images + image) * columns + column));
      }));
      scatter(to + row, 1, sizes.channels - channel, sum * (1.f / sizes.positions));
    }
  }

  // A warp has one value of the result.
  template <Dtype kDtype>
  DEVICE void classify(int image, const float* own) const {
    const int classes = classifier.classes, channels = sizes.channels, lane = thread_index() % kLanes;
    const int summed = classifier.variant == Variant::kLogits ? sizes.levels : 1;
#pragma unroll 1
    for (int index = thread_index() / kLanes; index < sizes.levels / summed * classes; index += kWarps) {
      const int first = index / classes, n = index % classes;
      float sum = sum_terms<1>(lane, summed * (channels + 1), kLanes, [&](int term) {
        const int level = first + unsigned(term) / (channels + 1), c = unsigned(term) % (channels + 1);
        const int64_t row = level * classes + n;
        const bool bias = c == channels;
        const float weight =
            value_at<kDtype>(bias ? classifier.bias.data : classifier.weight.data, bias ? row : row * channels + c);
        return Run<1>{weight * (bias ? 1.f : own[level * channels + c])};
      })[0];
      sum = sum_lanes(sum) * classifier.share(sizes.levels);
      if (lane == 0) store(output + (classifier.scores(image, first, sizes.levels) + n), sum);
    }
  }
};

// do[l, b, c] = Σ_n ds[b, l, n] · A[l, n, c], or the caller's own, as a matrix of ours. A thread has a run of it.
struct EmbeddingGrad {
  Sizes sizes;
  Classifier classifier;
  Array grad_output, grad_embedding;

  HOST_DEVICE int64_t runs() const { return sizes.images * sizes.levels * (sizes.row_length() / kRun); }
  int64_t blocks() const { return ceil_div(runs(), kThreads); }
  int shared_bytes() const { return 0; }

  DEVICE void run(int block) const {
    const int64_t index = int64_t(block) * kThreads + thread_index();
    if (index >= runs()) return;
    Digits<uint64_t> digits{uint64_t(index)};
    const int channel = digits.take(sizes.row_length() / kRun) * kRun, count = sizes.channels - channel;
    const int level = int(digits.rest / sizes.images);
    const int64_t image = digits.rest - level * sizes.images;
    Run<kRun> sum{};
    if (classifier.variant == Variant::kEmbedding) {
      sum = gather<kRun>(grad_output + ((image * sizes.levels + level) * sizes.channels + channel), 1, count);
    }
#pragma unroll 1
    for (int n = 0; n < classifier.classes; ++n) {
      const Array weights = classifier.weight + ((int64_t(level) * classifier.classes + n) * sizes.channels + channel);
      const float grad = load(grad_output + (classifier.scores(image, level, sizes.levels) + n));
      sum.add(gather<kRun>(weights, 1, count), grad);
    }
    store(grad_embedding + index * kRun, sum * classifier.share(sizes.levels));
  }
};

// dA[l, n, c] = Σ_b ds[b, l, n] · o[b, l, c], and da as one more column, where o is 1. A block has a few columns of
// one row, and its threads share the images.
struct ClassifierGrad {
  static constexpr int kColumns = 8;  // one sector of memory

  Sizes sizes;
  Classifier grads;
  Array grad_output;
  const float* embedding;

  HOST_DEVICE int groups() const { return ceil_div(sizes.channels + 1, kColumns); }
  int64_t blocks() const { return int64_t(sizes.levels) * grads.classes * groups(); }
  int shared_bytes() const { return kWarps * kColumns * 4; }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int c = digits.take(groups()) * kColumns + thread_index() % kColumns, row = digits.rest;
    const int level = row / grads.classes, n = row % grads.classes;
    float sum;
    with_dtype(grad_output.dtype, [&](auto dtype) {
      sum = sum_terms<1>(thread_index() / kColumns, sizes.images, kThreads / kColumns, [&](int64_t image) {
        const float grad = value_at<dtype.value>(grad_output.data, grads.scores(image, level, sizes.levels) + n);
        return Run<1>{c < sizes.channels ? grad * embedding[(image * sizes.levels + level) * sizes.channels + c]
                                         : grad};
      })[0];
    });
    float* sums = reinterpret_cast<float*>(shared_memory());
    sum = sum_lanes(sum, kColumns);
    if (thread_index() % kLanes < kColumns) sums[thread_index() / kLanes * kColumns + thread_index() % kLanes] = sum;
    sync_block();
    if (thread_index() >= kColumns || c > sizes.channels) return;
    for (int warp = 1; warp < kWarps; ++warp) sum += sums[warp * kColumns + thread_index()];
    const Array to = c < sizes.channels ? grads.weight + (int64_t(row) * sizes.channels + c) : grads.bias + row;
    store(to, sum * grads.share(sizes.levels));
  }
};

// dM[l, c, k] = Σ_b do[l, b, c] · g[l, b, k], in float32. A block has a tile of it.
struct FoldedGrad {
  Sizes sizes;
  Array grad_embedding, activated;
  float* grad_folded;

  int64_t blocks() const { return int64_t(sizes.levels) * sizes.channel_tiles() * sizes.depth_tiles(); }
  int shared_bytes() const { return multiply_bytes(activated.dtype); }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int k = digits.take(sizes.depth_tiles()) * kTile, channel = digits.take(sizes.channel_tiles()) * kTile;
    const int level = digits.rest;
    const int rows = at_most(kTile, sizes.channels - channel), columns = at_most(kTile, sizes.depth() - k);
    const Tile sums = multiply<kDownColumns, kDownColumns>(
        sizes.by_image(grad_embedding, level, sizes.row_length()).from(0, channel),
        sizes.by_image(activated, level, sizes.depth()).from(0, k), rows, columns, int(sizes.images));
    store_tile(sizes.by_channel(floats(grad_folded), level).from(channel, k), sums, rows, columns);
  }
};

// dg[l, b, k] = Σ_c do[l, b, c] · M[l, c, k] / Q, and from that dz. A slope of 1 leaves it dg. A block has a tile.
struct ActivatedGrad {
  Sizes sizes;
  Array grad_embedding, folded, activated, grad_linear;
  float negative_slope;

  int64_t blocks() const { return int64_t(sizes.levels) * sizes.image_tiles() * sizes.depth_tiles(); }
  int shared_bytes() const { return multiply_bytes(folded.dtype); }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int k = digits.take(sizes.depth_tiles()) * kTile;
    const int64_t image = int64_t(digits.take(sizes.image_tiles())) * kTile;
    const int level = digits.rest;
    const int rows = at_most(kTile, sizes.images - image), columns = at_most(kTile, sizes.depth() - k);
    const Tile sums =
        multiply<kAlongRows, kDownColumns>(sizes.by_image(grad_embedding, level, sizes.row_length()).from(image, 0),
                                           sizes.by_channel(folded, level).from(0, k), rows, columns, sizes.channels);
    const Matrix from = sizes.by_image(activated, level, sizes.depth()).from(image, k);
    const Matrix to = sizes.by_image(grad_linear, level, sizes.depth()).from(image, k);
    const float scale = 1.f / sizes.positions;
    for_each_run(sums, rows, columns, false, [&](int row, int column, Run<kRun> run) {
      store(to.at(row, column), through_activation(run * scale, load<kRun>(from.at(row, column)), negative_slope));
    });
  }
};

}  // namespace ubnet::gpu
