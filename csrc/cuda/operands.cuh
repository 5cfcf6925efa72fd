// The tensors and buffers of one pass, as the jobs take them.
#pragma once

#include "ortho_block.cuh"
#include "ortho_loss.cuh"

namespace ubnet::gpu {

inline Array array(uintptr_t address, Dtype dtype) { return {reinterpret_cast<char*>(address), dtype}; }

inline Planes planes(uintptr_t address, const Spec& spec) {
  return {array(address, spec.dtype), spec.strides[0], spec.strides[1], spec.strides[3]};
}

class Operands {
 public:
  Operands(const Plan& plan, const Pass& pass) : plan(plan), pass(pass) {}

 protected:
  Array saved(int64_t offset) const { return array(pass.saved + offset, plan.dtype); }
  Array workspace(int64_t offset) const { return array(pass.workspace + offset, plan.dtype); }
  static float* as_floats(Array buffer) { return reinterpret_cast<float*>(buffer.data); }

  Sizes sizes() const { return {plan.batch, plan.levels, plan.channels, plan.positions}; }
  Array output() const { return array(pass.outputs[0], plan.dtype); }
  Array weight(Addresses from, int index) const { return array(from[index], plan.weights[index].dtype); }
  int width(int level) const { return int(plan.maps[level].shape[1]); }

  // A level's map, or its gradient. Where the Ortho-Block is a step by itself, one tensor holds all levels.
  Map map(const std::vector<Spec>& specs, int level) const {
    const bool joined = plan.step == Step::kOrthoBlock;
    const auto& [shape, strides, dtype] = specs[joined ? 0 : level];
    const int channels = joined ? plan.channels : int(shape[1]);
    const Array values = array(pass.maps[joined ? 0 : level], dtype) + (joined ? level * strides[1] * channels : 0);
    const Axis y{int(shape[2]), plan.size[0]}, x{int(shape[3]), plan.size[1]};
    return {values, strides[0], strides[1], strides[2], strides[3], plan.batch, channels, y, x};
  }

  // Our own buffers have a row for each image and position, and g and dz one such matrix for each level.
  static Matrix rows(Array buffer, int columns) { return {buffer, round_up(columns, kRun)}; }
  Matrix level_rows(Array buffer, int level) const {
    return rows(buffer, plan.channels).from(level * plan.batch * plan.positions, 0);
  }
  Planes as_planes(Matrix rows) const { return {rows.values, plan.positions * rows.stride, 1, rows.stride}; }

  Matrix trans_weight(Addresses from, int level) const {
    return {weight(from, 0) + plan.first_column[level], plan.weights[0].shape[1]};
  }
  Array trans_bias(Addresses from, int level) const { return weight(from, 1) + int64_t(level) * plan.channels; }

  OrthoWeights ortho_weights(Addresses from) const {
    const int conv = plan.conv_index(), spatial = conv + 2;
    return {planes(from[conv], plan.weights[conv]), weight(from, conv + 1),
            planes(from[spatial], plan.weights[spatial])};
  }
  Filter filter() const {
    return {ortho_weights(pass.weights), plan.levels, plan.channels, plan.size[0], plan.size[1], plan.kernel_size};
  }

  Classifier classifier(Addresses from) const {
    if (plan.classes == 0) return {{}, {}, 0, Variant::kEmbedding};
    return {weight(from, 5), weight(from, 6), plan.classes, plan.variant};
  }

  Rows loss_rows(int index) const {
    return {weight(pass.weights, index), plan.levels, plan.row_lengths[index], plan.gram_splits[index], nullptr};
  }

  // Calls `launch_levels(first, end)` for as many levels at a time as one launch takes.
  template <class Launch>
  void in_groups(Launch launch_levels) const {
    for (int first = 0; first < plan.levels; first += kLevelsPerLaunch) {
      launch_levels(first, std::min(first + kLevelsPerLaunch, plan.levels));
    }
  }

  const Plan& plan;
  const Pass& pass;
};

}  // namespace ubnet::gpu
