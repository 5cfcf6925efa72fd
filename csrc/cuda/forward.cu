// The launches of the forward pass.
#include "operands.cuh"

namespace ubnet::gpu {
namespace {

class Forward : Operands {
 public:
  using Operands::Operands;

  void run() const {
    if (plan.step == Step::kOrthoLoss) return ortho_loss();
    in_groups([&](int first, int end) {
      Optional<Fold> fold;
      if (plan.has_ortho_block() && first == 0) fold = Fold{filter(), saved(plan.saved.folded), offsets()};
      // The last levels have the most channels, and so the slowest blocks for their bytes: they start first.
      if (plan.has_trans()) {
        EachLevel<Trans> jobs;
        for (int level = end - 1; level >= first; --level) jobs.add(trans(level));
        launch<3>(pass.stream, jobs, fold);
      } else {
        EachLevel<Pool> jobs;
        for (int level = end - 1; level >= first; --level) jobs.add(pool(level));
        launch<3>(pass.stream, jobs, fold);
      }
    });
    if (plan.has_ortho_block()) ortho_block();
  }

 private:
  Array activated() const { return saved(plan.saved.activated); }
  float* offsets() const { return as_floats(saved(plan.saved.offsets)); }

  Pool pool(int level) const {
    const bool alone = plan.step == Step::kPool;
    const Planes to =
        alone ? planes(pass.outputs[level], plan.outputs[level]) : as_planes(level_rows(activated(), level));
    return {Pooler(map(plan.maps, level), to.values.dtype), to, alone ? width(level) : round_up(plan.channels, kRun)};
  }

  Trans trans(int level) const {
    const Matrix none{array(0, plan.dtype), 0};
    const bool alone = plan.step == Step::kTrans;
    return {Pooler(map(plan.maps, level), plan.dtype),
            trans_weight(pass.weights, level),
            trans_bias(pass.weights, level),
            plan.differentiable ? rows(saved(plan.saved.pooled[level]), width(level)) : none,
            plan.differentiable || !alone ? level_rows(activated(), level) : none,
            alone ? planes(pass.outputs[0], plan.outputs[0]).from(0, int64_t(level) * plan.channels, 0) : Planes{},
            plan.channels,
            plan.positions,
            plan.negative_slope};
  }

  void ortho_block() const {
    float* partial_sums = as_floats(workspace(plan.forward_space.partial_sums[0]));
    launch(pass.stream, Readout{sizes(), activated(), saved(plan.saved.folded), plan.readout_split, partial_sums});
    launch(pass.stream, Classify{sizes(), partial_sums, offsets(), plan.readout_split.parts, classifier(pass.weights),
                                 as_floats(saved(plan.saved.embedding)), output()});
  }

  void ortho_loss() const {
    Rows conv = loss_rows(0), spatial = loss_rows(1);
    conv.partial_sums = as_floats(workspace(plan.forward_space.partial_sums[0]));
    spatial.partial_sums = as_floats(workspace(plan.forward_space.partial_sums[1]));
    launch(pass.stream, Gram{conv}, Gram{spatial});
    launch(pass.stream, Penalty{{conv, spatial},
                                plan.variant,
                                as_floats(workspace(plan.forward_space.gram)),
                                as_floats(saved(plan.saved.coefficients)),
                                as_floats(output())});
  }
};

}  // namespace

void Plan::forward(const Pass& pass) const {
  const OnDevice scope(device);
  Forward(*this, pass).run();
}

void check_device(int device) {
  const OnDevice scope(device);
  check_runnable(run_jobs<4, Penalty>);
}

}  // namespace ubnet::gpu
