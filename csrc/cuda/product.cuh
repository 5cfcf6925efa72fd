// The one matrix product of the backend: a block sums a tile of result[row, column] = Σ_k a[row, k] · b[column, k].
//
// The operands pass through shared memory. Each of the 8 warps has 16 rows by 32 columns, in the tensor cores' layout.
// 16-bit operands go to the tensor cores, and float32 ones to plain multiply-adds, which keep their accuracy.
#pragma once

#include "array.cuh"

namespace ubnet::gpu {

// The side of a tile: the default C, and the least power of two that holds the default 7×7 positions.
constexpr int kTile = 64;

// The depth of one tensor-core instruction. A tile must hold zeros from its depth up to a multiple of this.
constexpr int kDepthStep = 16;

// A matrix in global memory. The rows of our own start at whole vectors, and are filled up to one with zeros.
struct Matrix {
  Array values;
  int64_t stride;

  HOST_DEVICE Array at(int64_t row, int64_t column) const { return values + (row * stride + column); }
  HOST_DEVICE Matrix from(int64_t row, int64_t column) const { return {at(row, column), stride}; }
};

// kTile rows in shared memory. Each is one vector longer than its values, so that a column spreads over the banks.
struct Tile {
  char* data;
  Dtype dtype;
  int pitch;

  HOST_DEVICE static constexpr int bytes(Dtype dtype) { return kTile * (kTile * size_of(dtype) + kVectorBytes); }

  DEVICE Tile(char* data, Dtype dtype) : Tile(data, dtype, kTile * size_of(dtype)) {}
  DEVICE Tile(char* data, Dtype dtype, int row_bytes) : data(data), dtype(dtype), pitch(row_bytes + kVectorBytes) {}

  DEVICE Array at(int row, int column) const { return {data + (row * pitch + column * size_of(dtype)), dtype}; }
  DEVICE char* end() const { return data + kTile * pitch; }

  DEVICE Tile from_column(int column) const { return {at(0, column).data, dtype, pitch - kVectorBytes}; }

  // Starts to copy the corner of one of our own matrices in this dtype, and zeros beyond its `rows` and `columns`.
  DEVICE void fetch(Matrix from, int rows, int columns) const {
    const int size = size_of(dtype), shift = size == 4 ? 4 : 3;  // a row has 16 or 8 vectors
    const int byte = (thread_index() & ((1 << shift) - 1)) * kVectorBytes;
#pragma unroll 2
    for (int row = thread_index() >> shift; row < kTile; row += kThreads >> shift) {
      const bool present = row < rows && byte < columns * size;
      copy_async(data + (row * pitch + byte), from.values.data + (present ? row * from.stride * size + byte : 0),
                 present);
    }
  }
};

// A thread's share of a tile of weights, which have any dtype and alignment, and so pass through registers.
class WeightShare {
 public:
  DEVICE WeightShare(Matrix from, int rows, int columns)
      : values_(gather<kShare>(from.at(row(), column()), 1, row() < rows ? columns - column() : 0)) {}

  DEVICE void store_in(Tile tile) const { store(tile.at(row(), column()), values_); }

 private:
  static constexpr int kShare = kTile * kTile / kThreads;
  DEVICE static int row() { return thread_index() / (kTile / kShare); }
  DEVICE static int column() { return thread_index() % (kTile / kShare) * kShare; }

  Run<kShare> values_;
};

// Which way k runs through an operand.
enum Depth { kAlongRows, kDownColumns };

template <Depth kA, Depth kB>
class Product {
 public:
  DEVICE Product(int rows, int columns) : rows_(rows), columns_(columns) {}

  DEVICE void add(Tile a, Tile b, int depth) {
    if (first_row() >= rows_ || first_column() >= columns_) return;
    with_dtype(a.dtype, [&](auto dtype) {
      if constexpr (dtype.value == Dtype::kFloat32) {
        add_floats(a, b, depth);
      } else {
        add_fragments<dtype.value == Dtype::kBfloat16>(a, b, depth);
      }
    });
  }

  // Moves the sums to shared memory and back, to free their registers for a while. A thread touches only its own.
  static constexpr int kParkedBytes = kTile * kTile * 4;
  DEVICE void park(char* at) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) store<4>(parked(at, n), {sums_[n][0], sums_[n][1], sums_[n][2], sums_[n][3]});
  }
  DEVICE void resume(char* at) {
#pragma unroll
    for (int i = 0; i < 16; ++i) sums_[i / 4][i % 4] = load<4>(parked(at, i / 4))[i % 4];
  }

  // The sums, as a tile at the start of shared memory. The block must have passed a barrier since it last read there.
  DEVICE Tile result() const {
    const Tile tile(shared_memory(), Dtype::kFloat32);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      store<2>(tile.at(own_row(), own_column() + 8 * n), {sums_[n][0], sums_[n][1]});
      store<2>(tile.at(own_row() + 8, own_column() + 8 * n), {sums_[n][2], sums_[n][3]});
    }
    sync_block();
    return tile;
  }

 private:
  // Neighbouring warps share their rows, so that a few rows still use two of the multiprocessor's schedulers.
  DEVICE static int first_row() { return thread_index() / kLanes / 2 * 16; }
  DEVICE static int first_column() { return thread_index() / kLanes % 2 * 32; }
  DEVICE static int own_row() { return first_row() + thread_index() % kLanes / 4; }
  DEVICE static int own_column() { return first_column() + thread_index() % 4 * 2; }

  DEVICE static Array parked(char* at, int n) {
    return Array{at, Dtype::kFloat32} + 4 * (n * kThreads + thread_index());
  }

  template <Depth kDepth>
  DEVICE static void fragments(Tile tile, int line, int k, uint32_t (&into)[4]) {
    const int row = (kDepth == kAlongRows ? line : k) + thread_index() % 8, column = kDepth == kAlongRows ? k : line;
    load_fragments<kDepth == kDownColumns>(tile.data + (row * tile.pitch + column * 2), into);
  }

  template <bool kBfloat>
  DEVICE void add_fragments(Tile a, Tile b, int depth) {
    const int odd = thread_index() & 8,
              late = (thread_index() & 16) / 2;  // which of four 8×8 matrices a lane points to
#pragma unroll 1
    for (int k = 0; k < depth; k += kDepthStep) {
      uint32_t left[4], right[2][4];
      fragments<kA>(a, first_row() + odd, k + late, left);
      fragments<kB>(b, first_column() + late, k + odd, right[0]);
      fragments<kB>(b, first_column() + late + 16, k + odd, right[1]);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        multiply_fragments<kBfloat>(sums_[n], left, right[n / 2][n % 2 * 2], right[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  template <Depth kDepth>
  DEVICE static Run<4> four_deep(Tile tile, int line, int k) {
    if constexpr (kDepth == kAlongRows) {
      return load<4>({tile.data + (line * tile.pitch + k * 4), Dtype::kFloat32});
    } else {
      Run<4> run;
#pragma unroll
      for (int i = 0; i < 4; ++i) run[i] = load({tile.data + ((k + i) * tile.pitch + line * 4), Dtype::kFloat32});
      return run;
    }
  }

  // A tile's terms are added to each other before they meet the total, which keeps long sums accurate.
  DEVICE void add_floats(Tile a, Tile b, int depth) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[2][4] = {};
#pragma unroll 1
      for (int k = 0; k < depth; k += 4) {
        const Run<4> top = four_deep<kA>(a, own_row(), k), bottom = four_deep<kA>(a, own_row() + 8, k);
#pragma unroll
        for (int column = 0; column < 4; ++column) {
          const Run<4> right = four_deep<kB>(b, own_column() + 16 * half + column / 2 * 8 + column % 2, k);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[column / 2][column % 2] += top[i] * right[i];
            sums[column / 2][column % 2 + 2] += bottom[i] * right[i];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[2 * half + i / 4][i % 4] += sums[i / 4][i % 4];
    }
  }

  int rows_, columns_;
  float sums_[4][4] = {};
};

// Two tiles of each operand: one is multiplied while the next arrives.
constexpr int multiply_bytes(Dtype dtype) { return 4 * Tile::bytes(dtype); }

struct Ignore {
  DEVICE void operator()(Tile) const {}
};

// One tile of the product of two of our own matrices, which start at its corner. `inspect` sees each tile of `a`.
template <Depth kA, Depth kB, class Inspect = Ignore>
DEVICE Tile multiply(Matrix a, Matrix b, int rows, int columns, int depth, Inspect inspect = {}) {
  const Dtype dtype = a.values.dtype;
  const auto tile = [&](int k, int operand) {
    return Tile(shared_memory() + (k / kTile % 2 * 2 + operand) * Tile::bytes(dtype), dtype);
  };
  Product<kA, kB> product(rows, columns);
#pragma unroll 1
  for (int next = 0; next < depth + kTile; next += kTile) {
    if (next < depth) {
      if (kA == kAlongRows) tile(next, 0).fetch(a.from(0, next), rows, depth - next);
      if (kA == kDownColumns) tile(next, 0).fetch(a.from(next, 0), depth - next, rows);
      if (kB == kAlongRows) tile(next, 1).fetch(b.from(0, next), columns, depth - next);
      if (kB == kDownColumns) tile(next, 1).fetch(b.from(next, 0), depth - next, columns);
    }
    commit_copies();
    if (next == 0) continue;
    await_copies<1>();
    sync_block();
    const int k = next - kTile;
    product.add(tile(k, 0), tile(k, 1), at_most(kTile, depth - k));
    inspect(tile(k, 0));
    sync_block();
  }
  return product.result();
}

// Hands a tile's corner to `take(row, column, run)`, kRun columns at a time. Neighbouring threads get neighbouring
// runs, or else neighbouring rows, whichever are neighbours where they go.
template <class Take>
DEVICE void for_each_run(Tile tile, int rows, int columns, bool rows_are_neighbours, Take take) {
  const int runs = ceil_div(columns, kRun), inner = rows_are_neighbours ? rows : runs;
#pragma unroll 1
  for (int item = thread_index(); item < rows * runs; item += kThreads) {
    const int slow = unsigned(item) / unsigned(inner), fast = item - slow * inner;
    const int row = rows_are_neighbours ? fast : slow, column = (rows_are_neighbours ? slow : fast) * kRun;
    take(row, column, load<kRun>(tile.at(row, column)));
  }
}

// Writes a tile's corner to one of our own matrices, in whole runs.
DEVICE void store_tile(Matrix to, Tile tile, int rows, int columns) {
  for_each_run(tile, rows, columns, false, [&](int row, int column, Run<kRun> run) { store(to.at(row, column), run); });
}

// Takes an index apart into its digits, the fastest first.
template <class Int>
struct Digits {
  Int rest;

  DEVICE int take(int base) {
    const Int whole = rest;
    rest /= Int(base);
    return int(whole - rest * Int(base));
  }
};

}  // namespace ubnet::gpu
