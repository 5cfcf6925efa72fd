// Compiled once for each instruction set, with UBNET_ISA as the name of its namespace.
#include "head.h"
#include "ortho_block.h"
#include "ortho_loss.h"
#include "pool.h"
#include "train.h"
#include "trans.h"
#include "winograd.h"

namespace ubnet::UBNET_ISA {

static void prefer_huge_pages(Tensors tensors) {
  for (Index index = 0; index < tensors.count; ++index) {
    const Tensor& tensor = tensors.items[index];
    if (tensor.data) prefer_huge_pages(tensor.data, numel(tensor) * size_of(tensor.dtype));
  }
}

void run(const Pass& pass) {
  // What this pass fills has just been allocated.
  prefer_huge_pages(pass.backward ? pass.maps : pass.saved);
  if (!pass.backward) prefer_huge_pages(pass.outputs);
  switch (pass.step) {
    case Step::pool:
      return pool_step(pass);
    case Step::trans:
      return trans_step(pass);
    case Step::ortho_block:
      return ortho_block_step(pass);
    case Step::head:
      return head_step(pass);
    case Step::ortho_loss:
      return ortho_loss_step(pass);
  }
}

float train(const Training& training) { return train_step(training); }

void convolve(const Convolution& convolution) { winograd::Layer(convolution).run(); }

}  // namespace ubnet::UBNET_ISA
