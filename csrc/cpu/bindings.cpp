// The module ubnet_fast._cpu. It takes addresses and strides from backends/cpu.py, and knows nothing of torch.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "pass.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace py = pybind11;

namespace ubnet {
namespace {

struct Kernels {
  void (*run)(const Pass&);
  float (*train)(const Training&);
  void (*convolve)(const Convolution&);
};

template <class Value>
using Named = std::vector<std::pair<std::string, Value>>;

// Those that this processor and its operating system can run, fastest first.
Named<Kernels> instruction_sets() {
  Named<Kernels> sets;
#ifdef __x86_64__
  // Every processor with these two also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    sets.emplace_back("avx512", Kernels{avx512::run, avx512::train, avx512::convolve});
  }
  if (has_avx2) sets.emplace_back("avx2", Kernels{avx2::run, avx2::train, avx2::convolve});
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kBf16) {
    sets.emplace_back("neon_bf16", Kernels{neon_bf16::run, neon_bf16::train, neon_bf16::convolve});
  }
#endif
  sets.emplace_back("baseline", Kernels{baseline::run, baseline::train, baseline::convolve});
  return sets;
}

// Linux must know AMX, and a process must ask for it. That enlarges its signal frames, so we ask only when we need it.
#if defined(__x86_64__) && defined(__linux__)
constexpr int kSupportedStates = 0x1021, kRequestState = 0x1023, kTileData = 18;  // older headers lack them

bool has_amx() {
  std::uint64_t states = 0;
  return syscall(SYS_arch_prctl, kSupportedStates, &states) == 0 && states >> kTileData & 1;
}

bool may_use_amx() {
  static const bool granted = syscall(SYS_arch_prctl, kRequestState, kTileData) == 0;
  return granted;
}
#else
[[maybe_unused]] bool has_amx() { return false; }
bool may_use_amx() { return false; }
#endif

// What this processor can multiply bfloat16 with, fastest first.
Named<Products> bfloat16_units() {
  Named<Products> units;
#ifdef UBNET_X86_BFLOAT16
  if (!__builtin_cpu_supports("avx512bf16")) return units;
  if (has_amx()) units.emplace_back("amx", Products::amx);
  // Intel's vectors multiply float32 faster. Behind AMX they are listed only for the tests.
  if (has_amx() || __builtin_cpu_is("amd")) units.emplace_back("avx512_bf16", Products::vectors);
#else
  if (instruction_sets()[0].first == "neon_bf16") units.emplace_back("neon_bf16", Products::vectors);
#endif
  return units;
}

template <class Value>
Value find(const Named<Value>& values, const std::string& name) {
  for (const auto& [known, value] : values) {
    if (known == name) return value;
  }
  throw py::value_error("the CPU kernels know no \"" + name + "\"");
}

Kernels kernels_of(const std::string& instruction_set) {
  static const Named<Kernels> sets = instruction_sets();
  return find(sets, instruction_set);
}

// No unit means float32.
Products products_of(const std::string& unit) {
  static const Named<Products> units = bfloat16_units();
  const Products products = unit.empty() ? Products::float32 : find(units, unit);
  return products == Products::amx && !may_use_amx() ? Products::float32 : products;
}

const Named<Dtype> kDtypes = {
    {"torch.float32", Dtype::float32}, {"torch.bfloat16", Dtype::bfloat16}, {"torch.float16", Dtype::float16}};
const Named<Step> kSteps = {{"pool", Step::pool},
                            {"trans", Step::trans},
                            {"ortho_block", Step::ortho_block},
                            {"head", Step::head},
                            {"ortho_loss", Step::ortho_loss}};
const Named<Variant> kVariants = {{"", Variant::none},
                                  {"logits", Variant::logits},
                                  {"levels", Variant::levels},
                                  {"embedding", Variant::embedding},
                                  {"cosine", Variant::cosine},
                                  {"gram", Variant::gram},
                                  {"orthonet", Variant::orthonet}};

Tensor describe(py::handle spec) {
  Tensor tensor{nullptr, find(kDtypes, py::str(spec.attr("dtype"))), {1, 1, 1, 1}, {1, 1, 1, 1}};
  const py::tuple shape = spec.attr("shape"), strides = spec.attr("strides");
  if (shape.size() > 4) throw py::value_error("the CPU kernels take at most four dimensions");
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    tensor.shape[dim] = shape[dim].cast<Index>();
    tensor.strides[dim] = strides[dim].cast<Index>();
  }
  return tensor;
}

// A pass with everything but its addresses. Running it changes nothing in it, so threads can share one.
class Plan {
 public:
  // `groups` holds the specs of the five lists of tensors in `Pass`, in their order there.
  Plan(py::handle call, bool backward, const py::tuple& groups) {
    const py::tuple size = call.attr("size");
    pass_.step = find(kSteps, py::str(call.attr("step")));
    pass_.variant = find(kVariants, py::str(call.attr("variant")));
    pass_.backward = backward;
    pass_.height = size[0].cast<Index>();
    pass_.width = size[1].cast<Index>();
    pass_.negative_slope = call.attr("negative_slope").cast<float>();
    std::size_t index = 0;
    for (auto group : kGroups) {
      const py::sequence specs = groups[index++];
      (pass_.*group).count = specs.size();
      for (const py::object spec : specs) tensors_.push_back(describe(spec));
    }
  }

  void run(const std::string& instruction_set, int threads, const py::list& addresses) const {
    const Kernels kernels = kernels_of(instruction_set);
    if (addresses.size() != tensors_.size()) throw py::value_error("the CPU kernels were planned for other tensors");
    std::vector<Tensor> tensors = tensors_;
    const std::size_t optional = pass_.backward ? pass_.maps.count : 0;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      tensors[index].data = reinterpret_cast<char*>(addresses[index].cast<std::uintptr_t>());
      if (!tensors[index].data && index >= optional)
        throw py::value_error("a tensor has no memory: its storage was freed");
    }
    Pass pass = pass_;
    pass.threads = threads;
    const Tensor* next = tensors.data();
    for (auto group : kGroups) (pass.*group).items = std::exchange(next, next + (pass.*group).count);
    const py::gil_scoped_release unlocked;
    kernels.run(pass);
  }

 private:
  static constexpr Tensors Pass::* kGroups[] = {&Pass::maps, &Pass::weights, &Pass::outputs, &Pass::saved,
                                                &Pass::grad_weights};

  Pass pass_{};
  std::vector<Tensor> tensors_;
};

// A head, its optimizer's state and a store of maps, all at fixed addresses.
class Trainer {
 public:
  // `specs` are those of the maps and the parameters. `addresses` are theirs, and then those of Adam's averages,
  // squares and counts.
  Trainer(const py::sequence& specs, const py::sequence& addresses, const py::tuple& size, float negative_slope,
          std::uintptr_t statistics, const std::string& ortho_form, double ortho_weight) {
    std::size_t index = 0;
    const auto next = [&] {
      char* data = reinterpret_cast<char*>(addresses[index++].cast<std::uintptr_t>());
      if (!data) throw py::value_error("a tensor has no memory: its storage was freed");
      return data;
    };
    for (const py::object spec : specs) tensors_.emplace_back(describe(spec)).data = next();
    for (float** state : {training_.averages, training_.squares, training_.counts}) {
      for (Index at = 0; at < kParameters; ++at) state[at] = reinterpret_cast<float*>(next());
    }
    Pass& head = training_.head;
    head.step = Step::head;
    head.variant = Variant::logits;
    head.height = size[0].cast<Index>();
    head.width = size[1].cast<Index>();
    head.negative_slope = negative_slope;
    head.maps = {tensors_.data(), static_cast<Index>(tensors_.size()) - kParameters};
    head.weights = {tensors_.data() + head.maps.count, kParameters};
    training_.statistics = reinterpret_cast<const float*>(statistics);
    training_.ortho_form = find(kVariants, ortho_form);
    training_.ortho_weight = ortho_weight;
  }
  Trainer(const Trainer&) = delete;

  // The addresses are those of `Batch`, whose rows and targets the caller has checked. `hyperparameters` has a tuple
  // for each parameter.
  float step(const std::string& instruction_set, int threads, Index size, std::uintptr_t rows, std::uintptr_t targets,
             std::uintptr_t weights, std::uintptr_t offsets, const py::list& hyperparameters,
             const std::string& bfloat16_unit) const {
    const Kernels kernels = kernels_of(instruction_set);
    Training training = training_;
    training.head.threads = threads;
    training.head.products = products_of(bfloat16_unit);
    training.batch = {size, reinterpret_cast<const Index*>(rows), reinterpret_cast<const Index*>(targets),
                      reinterpret_cast<const float*>(weights), reinterpret_cast<const float*>(offsets)};
    for (Index index = 0; index < kParameters; ++index) {
      const py::tuple values = hyperparameters[index];
      const auto at = [&](int field) { return values[field].cast<double>(); };
      training.hyperparameters[index] = {at(0), at(1), at(2), at(3), at(4), values[5].cast<bool>()};
    }
    const py::gil_scoped_release unlocked;
    return kernels.train(training);
  }

 private:
  Training training_{};
  std::vector<Tensor> tensors_;
};

// The arguments are those of `Convolution`, which the caller has checked.
void convolve(const std::string& instruction_set, int threads, Index images, Index height, Index width, Index inputs,
              Index outputs, std::uintptr_t input, std::uintptr_t weight, std::uintptr_t bias, std::uintptr_t shortcut,
              std::uintptr_t output, bool relu) {
  const Kernels kernels = kernels_of(instruction_set);
  const auto at = [](std::uintptr_t address) { return reinterpret_cast<float*>(address); };
  const py::gil_scoped_release unlocked;
  kernels.convolve({images, height, width, inputs, outputs, at(input), at(weight), at(bias), at(shortcut), at(output),
                    relu, threads});
}

}  // namespace
}  // namespace ubnet

PYBIND11_MODULE(_cpu, module) {
  const auto names = [](const auto& named) {
    py::list found;
    for (const auto& entry : named) found.append(entry.first);
    return py::tuple(found);
  };
  module.attr("INSTRUCTION_SETS") = names(ubnet::instruction_sets());
  module.attr("BFLOAT16_UNITS") = names(ubnet::bfloat16_units());
  module.attr("PADDING") = ubnet::kPadding;
  module.def("convolve", &ubnet::convolve);
  py::class_<ubnet::Plan>(module, "Plan")
      .def(py::init<py::handle, bool, const py::tuple&>())
      .def("run", &ubnet::Plan::run);
  py::class_<ubnet::Trainer>(module, "Trainer")
      .def(py::init<const py::sequence&, const py::sequence&, const py::tuple&, float, std::uintptr_t,
                    const std::string&, double>())
      .def("step", &ubnet::Trainer::step, py::arg("instruction_set"), py::arg("threads"), py::arg("size"),
           py::arg("rows"), py::arg("targets"), py::arg("weights"), py::arg("offsets"), py::arg("hyperparameters"),
           py::arg("bfloat16_unit") = "");
}
