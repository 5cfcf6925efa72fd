// The orthogonal loss: a penalty on the Gram matrix G = W Wᵀ of each of two weights, as L rows.
//
// With n_i = max(‖w_i‖, ε), or 1 in the "gram" form, and the cosines U = G / (n nᵀ), the penalty is ½ Σ E ⊙ (U − I),
// where E, its derivative by U, is U − I, or in the "orthonet" form 2 / L² times that, off the diagonal only. Then
//
//   dW = K W        K[i, j] = 2 E[i, j] / (n_i n_j) − [i = j, n_i = ‖w_i‖] · 2 Σ_k E[i, k] U[i, k] / n_i²
//
// and the forward pass saves K. Both layouts of a weight keep a row together, and their order in it plays no part.
#pragma once

#include "product.cuh"

namespace ubnet::gpu {

// One weight as rows, and the partial sums [part, i, j] of its G, of which only those with i ≤ j are filled.
struct Rows {
  Array values;
  int levels;
  int64_t length;
  Split split;
  float* partial_sums;
};

// A block has a range of the columns, and a warp a pair of rows.
struct Gram {
  Rows rows;

  int64_t blocks() const { return rows.split.parts; }
  int shared_bytes() const { return 0; }

  DEVICE void run(int part) const {
    const int64_t first = part * rows.split.length, end = first + at_most(int(rows.split.length), rows.length - first);
    const int lane = thread_index() % kLanes, levels = rows.levels;
#pragma unroll 1
    for (int i = 0, j = thread_index() / kLanes;; j += kWarps) {
      while (i < levels && j >= levels) j += ++i - levels;
      if (i == levels) return;
      float sum;
      with_dtype(rows.values.dtype, [&](auto dtype) {
        const char *a = (rows.values + i * rows.length).data, *b = (rows.values + j * rows.length).data;
        sum = sum_terms<1>(first + lane, end, kLanes, [&](int64_t column) {
          return Run<1>{value_at<dtype.value>(a, column) * value_at<dtype.value>(b, column)};
        })[0];
      });
      sum = sum_lanes(sum);
      if (lane == 0) rows.partial_sums[(int64_t(part) * levels + i) * levels + j] = sum;
    }
  }
};

// One block adds up both G, and finds the loss and both K.
struct Penalty {
  static constexpr float kEpsilon = 1e-12f;  // F.normalize's
  static constexpr int kTeam = 4;            // lanes that share a sum: the 50 entries of 5 levels then fill the block

  Rows rows[2];
  Variant form;
  float *gram, *coefficients;  // [weight, i, j]
  float* loss;

  int64_t blocks() const { return 1; }
  int shared_bytes() const { return kWarps * 4; }

  DEVICE void run(int) const {
    const int levels = rows[0].levels, entries = 2 * levels * levels;
#pragma unroll 1
    for (int first = 0; first < entries; first += kThreads / kTeam) sum_parts(first + thread_index() / kTeam, entries);
    sync_block();
    float sum = 0;
#pragma unroll 1
    for (int row = thread_index() / kLanes; row < 2 * levels; row += kWarps) {
      const int matrix = row / levels * levels * levels;
      sum += penalise_row(gram + matrix, coefficients + matrix, row % levels);
    }
    sum = sum_block(sum, reinterpret_cast<float*>(shared_memory()));
    if (thread_index() == 0) *loss = sum;
  }

 private:
  DEVICE void sum_parts(int entry, int entries) const {
    const int levels = rows[0].levels, i = entry / levels % levels, j = entry % levels;
    const Rows& weight = rows[2 * entry >= entries];
    const float* first = weight.partial_sums + (i < j ? i * levels + j : j * levels + i);
    float sum = sum_terms<1>(thread_index() % kTeam, entry < entries ? weight.split.parts : 0, kTeam,
                             [&](int64_t part) { return Run<1>{first[part * levels * levels]}; })[0];
    sum = sum_lanes(sum, 1, kTeam);
    if (entry < entries && thread_index() % kTeam == 0) gram[entry] = sum;
  }

  DEVICE float norm(float square) const { return form == Variant::kGram ? 1.f : fmaxf(sqrtf(square), kEpsilon); }

  // A warp fills row i of K, and returns each lane's share of the penalty.
  DEVICE float penalise_row(const float* g, float* k, int i) const {
    const int levels = rows[0].levels, lane = thread_index() % kLanes;
    const float square = g[i * levels + i], own_norm = norm(square);
    const bool normalised = form != Variant::kGram && own_norm > kEpsilon;
    float penalty = 0, along = 0;
#pragma unroll 1
    for (int j = lane; j < levels; j += kLanes) {
      const float other_norm = norm(g[j * levels + j]);
      const float cosine = i == j && normalised ? square / square : g[i * levels + j] / own_norm / other_norm;
      const float excess = cosine - (i == j);
      const float slope = form == Variant::kOrthonet ? excess * (i == j ? 0.f : 2.f / levels / levels) : excess;
      penalty += slope * excess / 2;
      along += slope * cosine;
      k[i * levels + j] = 2 * slope / own_norm / other_norm;
    }
    along = sum_lanes(along);
    if (normalised && lane == i % kLanes) k[i * levels + i] -= 2 * along / square;
    return penalty;
  }
};

// dW = grad · K W. A thread has one value.
struct RowsGrad {
  Rows rows;
  const float *coefficients, *grad_loss;
  Array grad;

  int64_t blocks() const { return rows.levels * ceil_div(rows.length, kThreads); }
  int shared_bytes() const { return 0; }

  DEVICE void run(int block) const {
    Digits<unsigned> digits{unsigned(block)};
    const int i = digits.take(rows.levels);
    const int64_t column = int64_t(digits.rest) * kThreads + thread_index();
    if (column >= rows.length) return;
    const float scale = *grad_loss;
    float sum;
    with_dtype(grad.dtype, [&](auto dtype) {
      sum = sum_terms<1>(0, rows.levels, 1, [&](int64_t j) {
        const float value = value_at<dtype.value>(rows.values.data, j * rows.length + column);
        return Run<1>{coefficients[i * rows.levels + j] * value};
      })[0];
    });
    store(grad + (i * rows.length + column), scale * sum);
  }
};

}  // namespace ubnet::gpu
