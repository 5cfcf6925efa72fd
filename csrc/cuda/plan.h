// The backend as the host sees it: one call of backends/protocol.py, and the launches of its two passes.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ubnet::gpu {

// These are numbered as backends/cuda.py lists them.
enum class Dtype { kFloat32, kBfloat16, kFloat16 };
enum class Step { kPool, kTrans, kOrthoBlock, kHead, kOrthoLoss };
enum class Variant { kNone, kLogits, kLevels, kEmbedding, kCosine, kGram, kOrthonet };

struct Spec {
  std::vector<int64_t> shape, strides;
  Dtype dtype;
};

struct Call {
  Step step;
  Variant variant;
  std::vector<Spec> maps, grad_maps, weights, outputs;
  std::array<int, 2> size;
  float negative_slope;
  Dtype dtype;
  int device;
  bool differentiable;
};

using Addresses = const uintptr_t*;  // one for each `Spec` of a list in `Call`

// The tensors of one pass. In the backward pass `maps` and `outputs` are their gradients, and 0 is one not wanted.
struct Pass {
  Addresses maps{}, weights{}, outputs{}, grad_weights{};
  uintptr_t saved{}, workspace{}, stream{};
};

// How a long sum is cut, so that enough blocks share it.
struct Split {
  int parts = 0;
  int64_t length = 0;
};

// A call with its sizes, and the byte offset of each buffer in the saved tensor or in a pass's workspace.
struct Plan : Call {
  explicit Plan(Call call);

  void forward(const Pass& pass) const;
  void backward(const Pass& pass) const;

  bool has_trans() const { return step == Step::kTrans || step == Step::kHead; }
  bool has_ortho_block() const { return step == Step::kOrthoBlock || step == Step::kHead; }
  int conv_index() const { return step == Step::kHead ? 2 : 0; }  // the conv's bias and Ws follow it

  int64_t batch = 0;
  int levels = 0, channels = 0, positions = 0, kernel_size = 0, classes = 0;
  std::vector<int64_t> first_column;     // of each level in trans_weight
  std::array<int64_t, 2> row_lengths{};  // of the loss's two weights
  Split readout_split, trans_split, gram_splits[2];

  struct {
    std::vector<int64_t> pooled;
    int64_t activated = 0, folded = 0, offsets = 0, embedding = 0, coefficients = 0, bytes = 0;
  } saved;
  struct {
    int64_t partial_sums[2] = {}, gram = 0, bytes = 0;
  } forward_space;
  struct {
    std::vector<int64_t> partial_sums, grad_pooled;
    int64_t grad_embedding = 0, grad_folded = 0, grad_linear = 0, bytes = 0, bytes_with_grad_maps = 0;
  } backward_space;
};

// Throws unless this build can run on the device.
void check_device(int device);

// The most values that Ws may have in one channel, with the conv's padding around it.
extern const int kMostPaddedPositions;

}  // namespace ubnet::gpu
