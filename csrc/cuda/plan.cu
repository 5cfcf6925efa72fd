// The sizes of a call, how its long sums are cut, and where its buffers lie.
#include <utility>

#include "ortho_block.cuh"

namespace ubnet::gpu {
namespace {

// About as many blocks as a large GPU holds at once. It is not read from the device, so that the order of every sum
// is the same on all of them.
constexpr int kManyBlocks = 512;

// Cuts a sum into at most `most_parts`, each a whole number of tiles deep and at least `least_length`.
Split split(int64_t length, int64_t most_parts, int least_length) {
  const int64_t even = round_up(ceil_div(length, std::max<int64_t>(most_parts, 1)), kTile);
  const int64_t part = std::clamp<int64_t>(even, least_length, 1 << 30);
  return {int(ceil_div(length, part)), part};
}

// Appends a buffer to an allocation of `bytes`, and returns its offset.
int64_t place(int64_t& bytes, int64_t values, Dtype dtype) {
  return std::exchange(bytes, bytes + values * size_of(dtype));
}

void read_sizes(Plan& plan) {
  for (const Spec& spec : plan.maps) {
    for (const int64_t side : spec.shape) {
      if (side > INT_MAX / 2) throw std::length_error("backend \"cuda\" takes maps with dimensions below 2^30");
    }
  }
  plan.levels = int(plan.maps.size());
  if (plan.step != Step::kOrthoLoss) plan.batch = plan.maps[0].shape[0];
  if (plan.has_trans()) {
    plan.channels = int(plan.weights[0].shape[0]);
    plan.first_column = {0};
    for (const Spec& spec : plan.maps) plan.first_column.push_back(plan.first_column.back() + spec.shape[1]);
  }
  if (plan.has_ortho_block() || plan.step == Step::kOrthoLoss) {
    const auto& spatial = plan.weights[plan.step == Step::kOrthoLoss ? 1 : plan.conv_index() + 2].shape;
    plan.levels = int(spatial[0]), plan.channels = int(spatial[1]), plan.size = {int(spatial[2]), int(spatial[3])};
    plan.kernel_size = int(plan.weights[plan.conv_index()].shape[3]);
  }
  if (plan.weights.size() == 7) plan.classes = int(plan.weights[5].shape[1]);
  plan.positions = plan.size[0] * plan.size[1];
}

void lay_out_loss(Plan& plan) {
  const int64_t channels = plan.channels, entries = int64_t(plan.levels) * plan.levels;
  plan.row_lengths = {channels * channels * plan.kernel_size * plan.kernel_size, channels * plan.positions};
  for (int index = 0; index < 2; ++index) {
    // One block adds the parts up, so they are fewer than elsewhere.
    const Split cut = plan.gram_splits[index] = split(plan.row_lengths[index], kManyBlocks / 4, kThreads);
    plan.forward_space.partial_sums[index] = place(plan.forward_space.bytes, cut.parts * entries, Dtype::kFloat32);
  }
  plan.forward_space.gram = place(plan.forward_space.bytes, 2 * entries, Dtype::kFloat32);
  plan.saved.coefficients = place(plan.saved.bytes, 2 * entries, Dtype::kFloat32);
}

// Buffers that are read as vectors are whole vectors long, and come first, so all of them are aligned with no gaps.
// That keeps the saved bytes linear in the batch, as torch.compile needs them.
void lay_out(Plan& plan) {
  auto &saved = plan.saved.bytes, &forward = plan.forward_space.bytes, &backward = plan.backward_space.bytes;
  const Sizes sizes{plan.batch, plan.levels, plan.channels, plan.positions};
  const int64_t rows = plan.batch * plan.positions, levels = plan.levels, length = sizes.row_length();
  const auto pooled_values = [&](const Spec& map) { return rows * round_up(map.shape[1], kRun); };

  if (plan.differentiable || plan.has_ortho_block()) {
    plan.saved.activated = place(saved, levels * rows * length, plan.dtype);
  }
  plan.backward_space.grad_linear = place(backward, levels * rows * length, plan.dtype);
  if (plan.has_trans() && plan.differentiable) {
    int64_t tiles = 0;
    for (const Spec& map : plan.maps) tiles += sizes.channel_tiles() * ceil_div(map.shape[1], kTile);
    plan.trans_split = split(rows, kManyBlocks / tiles, 3 * kTile);
    for (const Spec& map : plan.maps) {
      plan.saved.pooled.push_back(place(saved, pooled_values(map), plan.dtype));
      const TransPartials partials{nullptr, plan.channels, int(map.shape[1]), plan.trans_split};
      const int64_t values = partials.stride() * plan.channels * plan.trans_split.parts;
      plan.backward_space.partial_sums.push_back(place(backward, values, Dtype::kFloat32));
    }
  }
  if (plan.has_ortho_block()) {
    const int64_t tiles = std::max<int64_t>(levels * sizes.image_tiles() * sizes.channel_tiles(), 1);
    const int64_t folded = levels * plan.channels * sizes.depth(), embedding = plan.batch * levels * length;
    plan.readout_split = split(sizes.depth(), kManyBlocks / 2 / tiles, 2 * kTile);
    plan.saved.folded = place(saved, folded, plan.dtype);
    plan.saved.offsets = place(saved, levels * plan.channels, Dtype::kFloat32);
    plan.saved.embedding = place(saved, plan.classes ? plan.batch * levels * plan.channels : 0, Dtype::kFloat32);
    plan.forward_space.partial_sums[0] = place(forward, plan.readout_split.parts * embedding, Dtype::kFloat32);
    plan.backward_space.grad_folded = place(backward, folded, Dtype::kFloat32);
    plan.backward_space.grad_embedding = place(backward, embedding, plan.dtype);
  }
  auto& with_grad_maps = plan.backward_space.bytes_with_grad_maps = backward;
  if (plan.has_trans()) {
    for (const Spec& map : plan.maps) {
      plan.backward_space.grad_pooled.push_back(place(with_grad_maps, pooled_values(map), plan.dtype));
    }
  }
}

}  // namespace

const int kMostPaddedPositions = Filter::kMostPadded;

Plan::Plan(Call call) : Call(std::move(call)) {
  read_sizes(*this);
  if (step == Step::kOrthoLoss) {
    lay_out_loss(*this);
  } else if (step != Step::kPool) {
    lay_out(*this);
  }
}

}  // namespace ubnet::gpu
