// What the bindings hand to the kernels: one forward or backward pass of a step in backends/protocol.py, a whole
// training step, or a convolution of a frozen backbone.
//
// This file is shared by code for all instruction sets, so it holds data only. The linker would keep one copy of an
// inline function, and that copy might use instructions that the processor lacks.
#pragma once

#include <cstdint>

// The assemblers that come with older compilers know no AMX.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define UBNET_X86_BFLOAT16
#endif

namespace ubnet {

using Index = std::int64_t;

// Rows of channels are padded with zeros to whole cache lines, which are whole vectors in every instruction set.
constexpr Index kPadding = 16;

enum class Dtype { float32, bfloat16, float16 };
enum class Step { pool, trans, ortho_block, head, ortho_loss };
enum class Variant { none, logits, levels, embedding, cosine, gram, orthonet };

// How a training step may compute its two large products. The last two round the factors to bfloat16.
enum class Products { float32, vectors, amx };

// One with fewer than four dimensions ends in dimensions of 1.
struct Tensor {
  char* data;
  Dtype dtype;
  Index shape[4];
  Index strides[4];
};

struct Tensors {
  const Tensor* items;
  Index count;
};

struct Pass {
  Step step;
  Variant variant;
  bool backward;
  Index height, width;  // what the maps are pooled to
  float negative_slope;
  int threads;
  Products products;
  Tensors maps;  // going backward, their gradients; one that is not wanted has no data
  Tensors weights;
  Tensors outputs;  // going backward, their gradients
  Tensors saved;    // none if no backward pass can follow
  Tensors grad_weights;
};

// Some rows of a store of maps. The other arrays have an entry for each of these rows.
struct Batch {
  Index size;
  const Index *rows, *targets;
  const float* weights;  // or null
  const float* offsets;  // [size, classes], or null
};

struct Hyperparameters {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;  // AdamW
};

constexpr Index kParameters = 7;

struct Training {
  Pass head;  // with the whole store as its maps, and float32 parameters as its weights
  Batch batch;
  const float* statistics;  // each input channel's mean and then each one's scale, or null
  Variant ortho_form;
  double ortho_weight;
  Hyperparameters hyperparameters[kParameters];
  float *averages[kParameters], *squares[kParameters], *counts[kParameters];  // Adam's state
};

// relu(conv(input) + bias + shortcut), with a 3×3 kernel, a stride of 1 and a padding of 1. The maps are dense, with
// their channels last, and both numbers of channels are multiples of kPadding.
struct Convolution {
  Index images, height, width, inputs, outputs;
  const float* input;
  const float* weight;  // [outputs / kPadding, inputs, 3, 3, kPadding]
  const float* bias;
  const float* shortcut;  // or null
  float* output;
  bool relu;
  int threads;
};

// kernels.cpp defines one set of these each time it is compiled. `train` returns the loss.
namespace baseline {
void run(const Pass& pass);
float train(const Training& training);
void convolve(const Convolution& convolution);
}  // namespace baseline
namespace avx2 {
void run(const Pass& pass);
float train(const Training& training);
void convolve(const Convolution& convolution);
}  // namespace avx2
namespace avx512 {
void run(const Pass& pass);
float train(const Training& training);
void convolve(const Convolution& convolution);
}  // namespace avx512
namespace neon_bf16 {
void run(const Pass& pass);
float train(const Training& training);
void convolve(const Convolution& convolution);
}  // namespace neon_bf16

}  // namespace ubnet
