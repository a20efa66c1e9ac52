// Batches, and the readers of files and datasets with Python's tokenizers and processors.
#include "torchsmash/hub/data/data.h"

#include "torchsmash/hub/data/sources.h"
#include "torchsmash/python/bindings.h"

namespace torchsmash::python {
namespace {

using Tensors = std::vector<at::Tensor>;
using PlainBatch = std::pair<Tensors, std::optional<at::Tensor>>;

class PythonTokenizer final : public Tokenizer {
 public:
  explicit PythonTokenizer(py::object encode) : encode_(std::move(encode)) {}

  std::vector<int64_t> encode(std::string_view text) const override {
    return encode_.call<std::vector<int64_t>>("__call__", text);
  }

  std::string decode(std::span<const int64_t> /*ids*/) const override {
    throw std::logic_error("reading data decodes nothing");
  }

 private:
  Object encode_;
};

class PythonProcessor final : public Processor {
 public:
  explicit PythonProcessor(py::object process) : process_(std::move(process)) {}

  Tensors process(const Tensors& raw) const override {
    return process_.call<Tensors>("__call__", raw);
  }

 private:
  Object process_;
};

DataModule load_data(const std::string& source, int64_t batch_size,
                     std::optional<int64_t> max_samples, const py::object& encode, int64_t context,
                     const py::object& process, std::vector<std::string> input_names,
                     py::object show) {
  const hub::DataOptions options = {
      .batch_size = batch_size,
      .max_samples = max_samples,
      .processor = process.is_none() ? nullptr : std::make_shared<PythonProcessor>(process),
      .tokenizer = encode.is_none() ? nullptr : std::make_shared<PythonTokenizer>(encode),
      .text = {.context = context},
      .input_names = std::move(input_names),
      .progress = progress_of(std::move(show))};
  const py::gil_scoped_release no_gil;
  return hub::load_data(source, options);
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<DataModule>(module, "DataModule")
      .def(py::init([](const std::vector<PlainBatch>& batches) {
        return DataModule(c10::fmap(batches, [](const PlainBatch& batch) {
          return Batch{batch.first, batch.second.value_or(at::Tensor())};
        }));
      }))
      .def("__len__", &DataModule::size)
      .def("batch",
           [](const DataModule& data, int64_t index) {
             const Batch batch = data.batch(index);
             return PlainBatch(batch.inputs,
                               batch.labels.defined() ? std::optional(batch.labels) : std::nullopt);
           })
      .def("protocol", &DataModule::protocol)
      .def("spread", &DataModule::spread)
      .def("test", &DataModule::test)
      .def("for_calibration", &DataModule::for_calibration);
  module.def("load_data", load_data);
  module.def("is_tensor_file", hub::is_tensor_file);

  py::class_<Processor, std::shared_ptr<Processor>>(module, "Processor")
      .def("process", &Processor::process, WithoutGil())
      .def("attachments", &Processor::attachments);
  module.def(
      "load_processor",
      [](const std::string& source) {
        return std::const_pointer_cast<Processor>(hub::load_processor(source));
      },
      WithoutGil());
}

}  // namespace torchsmash::python
