// The data sparsifiers and their schedulers.
#include "torchsmash/python/bindings.h"
#include "torchsmash/sparsity/data_norm_sparsifier.h"
#include "torchsmash/sparsity/data_scheduler.h"

namespace torchsmash::python {
namespace {

class PythonSparsifier final : public BaseDataSparsifier {
 public:
  PythonSparsifier(const nlohmann::json& defaults, py::object update)
      : BaseDataSparsifier({}, defaults), update_(std::move(update)) {}

 private:
  void update_mask(const std::string& name, const at::Tensor& data,
                   const nlohmann::json& settings) override {
    update_.call("__call__", name, data, settings);
  }

  Object update_;
};

class PythonScheduler final : public BaseDataScheduler {
 public:
  PythonScheduler(BaseDataSparsifier& sparsifier, std::string key, py::object schedule)
      : BaseDataScheduler(sparsifier, std::move(key)), schedule_(std::move(schedule)) {
    step();
  }

 private:
  double get_schedule_param(const std::string& name, double base, int64_t epoch) const override {
    return schedule_.call<double>("__call__", name, base, epoch);
  }

  Object schedule_;
};

}  // namespace

void bind_sparsity(py::module_& module) {
  using nlohmann::json;
  using Sparsifier = BaseDataSparsifier;
  using Names = std::vector<std::string>;
  py::class_<SparsifierState>(module, "SparsifierState")
      .def("save", &SparsifierState::save, WithoutGil())
      .def_static("load", &SparsifierState::load, WithoutGil());

  py::class_<Sparsifier>(module, "Sparsifier")
      .def(py::init([](const json& defaults, py::object update) -> std::unique_ptr<Sparsifier> {
        return std::make_unique<PythonSparsifier>(defaults, std::move(update));
      }))
      .def(py::init([](double level, std::array<int64_t, 2> block, std::optional<int64_t> zeros,
                       bool is_l2) -> std::unique_ptr<Sparsifier> {
        return std::make_unique<DataNormSparsifier>(
            DataNormOptions{level, block, zeros, is_l2 ? Norm::kL2 : Norm::kL1});
      }))
      .def("add_data",
           [](Sparsifier& self, const std::string& name, const at::Tensor& data, const json& config,
              bool reuse_mask, const std::optional<at::Tensor>& mask) {
             self.add_data(name, data, config, {reuse_mask, mask.value_or(at::Tensor())});
           })
      .def("add_module",
           [](Sparsifier& self, const Model& model, const Names& include, const Names& exclude,
              const json& config) { return self.add_module(model, {include, exclude}, config); })
      .def("remove_data", &Sparsifier::remove_data)
      .def("names", &Sparsifier::names)
      .def("get_data", &Sparsifier::get_data)
      .def("get_mask", &Sparsifier::get_mask)
      .def("set_mask", &Sparsifier::set_mask)
      .def("config",
           [](const Sparsifier& self, std::string_view name) { return self.config(name); })
      .def("update_config", [](Sparsifier& self, std::string_view name,
                               const json& config) { self.config(name).update(config); })
      .def("step", &Sparsifier::step, WithoutGil())
      .def("enable_mask_update", &Sparsifier::enable_mask_update)
      .def("squash_mask", py::overload_cast<const Names&, bool>(&Sparsifier::squash_mask))
      .def("state_dict", &Sparsifier::state_dict)
      .def("load_state_dict", &Sparsifier::load_state_dict);

  using Scheduler = BaseDataScheduler;
  py::class_<Scheduler>(module, "Scheduler")
      .def(py::init([](Sparsifier& sparsifier, std::string key,
                       py::object schedule) -> std::unique_ptr<Scheduler> {
             return std::make_unique<PythonScheduler>(sparsifier, std::move(key),
                                                      std::move(schedule));
           }),
           py::keep_alive<1, 2>())
      .def(py::init([](Sparsifier& sparsifier, double initial_level, int64_t begin,
                       int64_t steps) -> std::unique_ptr<Scheduler> {
             return std::make_unique<CubicDataScheduler>(sparsifier,
                                                         CubicOptions{initial_level, begin, steps});
           }),
           py::keep_alive<1, 2>())
      .def("step", &Scheduler::step)
      .def("last_epoch", &Scheduler::last_epoch)
      .def("get_last_param", &Scheduler::get_last_param)
      .def("state_dict", &Scheduler::state_dict)
      .def("load_state_dict", &Scheduler::load_state_dict);
}

}  // namespace torchsmash::python
