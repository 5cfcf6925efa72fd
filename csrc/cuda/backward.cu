// The launches of the backward pass.
#include "operands.cuh"

namespace ubnet::gpu {
namespace {

class Backward : Operands {
 public:
  using Operands::Operands;

  void run() const {
    if (plan.step == Step::kOrthoLoss) return ortho_loss();
    if (plan.has_ortho_block()) ortho_block();
    if (plan.step == Step::kTrans) {
      launch(pass.stream, ActivationGrad{planes(pass.outputs[0], plan.outputs[0]), activated(), grad_linear(),
                                         plan.batch, plan.levels, plan.channels, plan.positions, plan.negative_slope});
    }
    in_groups([&](int first, int end) {
      weight_grads(first, end);
      EachLevel<SumTransPartials> sums;
      EachLevel<Unpool> unpool;
      for (int level = first; level < end; ++level) {
        if (plan.has_trans()) {
          sums.add({partials(level), trans_weight(pass.grad_weights, level), trans_bias(pass.grad_weights, level)});
        }
        if (wanted(level)) unpool.add({unpool_source(level), map(plan.grad_maps, level)});
      }
      launch(pass.stream, sums, unpool);
    });
  }

 private:
  bool wanted(int level) const { return pass.maps[plan.step == Step::kOrthoBlock ? 0 : level] != 0; }
  Array activated() const { return saved(plan.saved.activated); }
  Array grad_embedding() const { return workspace(plan.backward_space.grad_embedding); }
  float* grad_folded() const { return as_floats(workspace(plan.backward_space.grad_folded)); }
  Array grad_linear() const { return workspace(plan.backward_space.grad_linear); }
  Matrix grad_pooled(int level) const { return rows(workspace(plan.backward_space.grad_pooled[level]), width(level)); }

  TransPartials partials(int level) const {
    float* values = as_floats(workspace(plan.backward_space.partial_sums[level]));
    return {values, plan.channels, width(level), plan.trans_split};
  }

  Planes unpool_source(int level) const {
    if (plan.step == Step::kPool) return planes(pass.outputs[level], plan.outputs[level]);
    return as_planes(plan.has_trans() ? grad_pooled(level) : level_rows(grad_linear(), level));
  }

  void ortho_block() const {
    launch(pass.stream, EmbeddingGrad{sizes(), classifier(pass.weights), output(), grad_embedding()});
    Optional<ActivatedGrad> activated_grad;
    if (plan.has_trans() || wanted(0)) {
      activated_grad = ActivatedGrad{sizes(),     grad_embedding(), saved(plan.saved.folded),
                                     activated(), grad_linear(),    plan.has_trans() ? plan.negative_slope : 1.f};
    }
    launch(pass.stream, FoldedGrad{sizes(), grad_embedding(), activated(), grad_folded()}, activated_grad);
  }

  // All that needs only dz and dM.
  void weight_grads(int first, int end) const {
    EachLevel<TransWeightGrad> trans;
    EachLevel<PooledGrad> pooled;
    const int64_t count = plan.batch * plan.positions;
    for (int level = first; level < end && plan.has_trans(); ++level) {
      const Matrix grads = level_rows(grad_linear(), level);
      trans.add({grads, rows(saved(plan.saved.pooled[level]), width(level)), count, partials(level)});
      if (wanted(level)) {
        pooled.add({grads, trans_weight(pass.weights, level), grad_pooled(level), count, plan.channels, width(level)});
      }
    }
    Optional<Unfold> unfold;
    Optional<ClassifierGrad> classify;
    if (plan.has_ortho_block() && first == 0) {
      unfold = Unfold{filter(), grad_folded(), grad_embedding(), plan.batch, ortho_weights(pass.grad_weights)};
      classify =
          ClassifierGrad{sizes(), classifier(pass.grad_weights), output(), as_floats(saved(plan.saved.embedding))};
    }
    launch<3>(pass.stream, trans, unfold, classify, pooled);  // with the registers for 4, sm_80 spills
  }

  void ortho_loss() const {
    const auto job = [&](int index) {
      const float* coefficients = as_floats(saved(plan.saved.coefficients)) + index * plan.levels * plan.levels;
      return RowsGrad{loss_rows(index), coefficients, as_floats(output()), weight(pass.grad_weights, index)};
    };
    launch(pass.stream, job(0), job(1));
  }
};

}  // namespace

void Plan::backward(const Pass& pass) const {
  const OnDevice scope(device);
  Backward(*this, pass).run();
}

}  // namespace ubnet::gpu
