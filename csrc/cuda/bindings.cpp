// The module ubnet_fast._cuda. It takes addresses and strides from backends/cuda.py, and knows nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>

#include "plan.h"

namespace py = pybind11;

namespace ubnet::gpu {
namespace {

using Described = std::vector<std::tuple<std::vector<int64_t>, std::vector<int64_t>, int>>;

std::vector<Spec> specs(const Described& tensors) {
  std::vector<Spec> all;
  for (const auto& [shape, strides, dtype] : tensors) all.push_back({shape, strides, Dtype(dtype)});
  return all;
}

Plan make_plan(int step, int variant, const Described& maps, const Described& grad_maps, const Described& weights,
               const Described& outputs, std::array<int, 2> size, float negative_slope, int dtype, int device,
               bool differentiable) {
  return Plan({Step(step), Variant(variant), specs(maps), specs(grad_maps), specs(weights), specs(outputs), size,
               negative_slope, Dtype(dtype), device, differentiable});
}

// `addresses` are those of the maps, the weights, the outputs, the weights' gradients if any, and the saved tensor.
void run(const Plan& plan, bool backward, const std::vector<uintptr_t>& addresses, uintptr_t workspace,
         uintptr_t stream) {
  Pass pass{addresses.data()};
  pass.weights = pass.maps + plan.maps.size();
  pass.outputs = pass.weights + plan.weights.size();
  pass.grad_weights = pass.outputs + plan.outputs.size();
  const uintptr_t *saved = pass.grad_weights + (backward ? plan.weights.size() : 0), *end = saved + !!plan.saved.bytes;
  if (end != addresses.data() + addresses.size())
    throw py::value_error("the CUDA kernels were planned for other tensors");
  if (std::count(backward ? pass.weights : pass.maps, end, 0)) {
    throw py::value_error("a tensor has no memory: its storage was freed");
  }
  pass.saved = plan.saved.bytes ? *saved : 0, pass.workspace = workspace, pass.stream = stream;
  if (pass.saved % 16) throw py::value_error("a hook has moved a saved tensor to an address that is no multiple of 16");
  // A launch waits when the GPU's queue is full.
  const py::gil_scoped_release unlocked;
  backward ? plan.backward(pass) : plan.forward(pass);
}

}  // namespace
}  // namespace ubnet::gpu

PYBIND11_MODULE(_cuda, module) {
  using namespace ubnet::gpu;
  module.attr("MOST_PADDED_POSITIONS") = kMostPaddedPositions;
  module.def("check_device", check_device);
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def("run", run)
      .def("bytes", [](const Plan& plan) {
        const auto& backward = plan.backward_space;
        return std::tuple(plan.saved.bytes, plan.forward_space.bytes, backward.bytes, backward.bytes_with_grad_maps);
      });
}
