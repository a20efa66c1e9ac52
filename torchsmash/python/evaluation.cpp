// The evaluation agent, and metrics that are written in Python.
#include "torchsmash/evaluation/agent.h"
#include "torchsmash/python/bindings.h"

namespace torchsmash::python {
namespace {

MetricInfo info_of(const py::object& metric) {
  return {metric.attr("name").cast<std::string>(), metric.attr("unit").cast<std::string>(),
          metric.attr("higher_is_better").cast<bool>(), metric.attr("needs_data").cast<bool>()};
}

std::optional<at::Tensor> or_none(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

class PythonStatefulMetric final : public StatefulMetric {
 public:
  explicit PythonStatefulMetric(const py::object& metric)
      : StatefulMetric(info_of(metric), metric.attr("call_type").cast<std::string>()),
        metric_(metric) {}

  void reset() override { metric_.call("reset"); }
  void update(const at::Tensor& first, const at::Tensor& second) override {
    metric_.call("update", first, or_none(second));
  }
  MetricResult compute() override { return {.value = metric_.call<double>("compute")}; }

 private:
  Object metric_;
};

class PythonMeanMetric final : public MeanMetric {
 public:
  explicit PythonMeanMetric(const py::object& metric)
      : MeanMetric(info_of(metric), metric.attr("call_type").cast<std::string>()),
        metric_(metric) {}

  at::Tensor score(const at::Tensor& first, const at::Tensor& second) override {
    return metric_.call<at::Tensor>("score", first, or_none(second));
  }

 private:
  Object metric_;
};

/// `compute` takes no arguments, as Python holds the model and the data in their own forms.
class PythonBaseMetric final : public BaseMetric {
 public:
  PythonBaseMetric(const py::object& metric, py::object compute)
      : BaseMetric(info_of(metric)), compute_(std::move(compute)) {}

  MetricResult compute(const Model& /*model*/, const DataModule& /*data*/) override {
    return {.value = compute_.call<double>("__call__")};
  }

 private:
  Object compute_;
};

using Request = std::variant<std::string, std::shared_ptr<Metric>>;

EvaluationAgent make_agent(const std::vector<Request>& requests,
                           const std::optional<DataModule>& data, py::object show) {
  const auto request_of = [](const Request& request) {
    return std::visit([](const auto& one) { return Task::Request(one); }, request);
  };
  Task task(request_of(requests.at(0)), data.value_or(DataModule()));
  for (const Request& request : std::span(requests).subspan(1)) task.add(request_of(request));
  return EvaluationAgent(task, progress_of(std::move(show)));
}

template <typename Kind, typename... Arguments>
std::shared_ptr<Metric> metric_of(const Arguments&... arguments) {
  return std::make_shared<Kind>(arguments...);
}

}  // namespace

void bind_evaluation(py::module_& module) {
  const py::class_<Metric, std::shared_ptr<Metric>> opaque(module, "Metric");
  module.def("stateful_metric", metric_of<PythonStatefulMetric, py::object>);
  module.def("mean_metric", metric_of<PythonMeanMetric, py::object>);
  module.def("base_metric", metric_of<PythonBaseMetric, py::object, py::object>);

  py::class_<MetricResult>(module, "MetricResult")
      .def_readonly("name", &MetricResult::name)
      .def_readonly("value", &MetricResult::value)
      .def_readonly("unit", &MetricResult::unit)
      .def_readonly("standard_error", &MetricResult::standard_error)
      .def_readonly("protocol", &MetricResult::protocol)
      .def_readonly("higher_is_better", &MetricResult::higher_is_better)
      .def("__repr__", [](const MetricResult& result) {
        return std::string(
            trim(fmt::format("{}: {:.6g} {}", result.name, result.value, result.unit)));
      });

  py::class_<Evaluation>(module, "Evaluation")
      .def_readonly("model", &Evaluation::model)
      .def_readonly("metrics", &Evaluation::metrics)
      .def("__contains__", &Evaluation::contains)
      .def("__getitem__", &Evaluation::operator[])
      .def("__iter__",
           [](const Evaluation& evaluation) {
             return py::iter(py::cast(evaluation.metrics, py::return_value_policy::copy));
           })
      .def("to_dict", &Evaluation::to_json)
      .def("__repr__", printed<Evaluation>);

  py::class_<EvaluationAgent>(module, "EvaluationAgent")
      .def(py::init(&make_agent))
      .def("evaluate", &EvaluationAgent::evaluate, WithoutGil());
}

}  // namespace torchsmash::python
