#include "torchsmash/model/model.h"

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/runtime/cuda_graphs.h"

namespace torchsmash {

Model ModelBackend::compiled() const { fail("{} has no graph to compile", name()); }

Model ModelBackend::with_step_cache(const TargetModules& /*blocks*/, int64_t /*interval*/) const {
  fail("{} has no graph to rewrite", name());
}

Model ModelBackend::other_method(const std::string& name) const {
  fail("the model has no method {:?}", name);
}

std::string Model::name() const { return name_.empty() ? backend_->name() : name_; }

std::string Model::method() const { return backend_->method(); }

std::vector<std::string> Model::input_names() const { return backend_->input_names(); }

std::vector<std::string> Model::warnings() const { return backend_->warnings(); }

c10::IValue Model::forward(std::vector<at::Tensor> inputs) const {
  const CountedCall counted("call", attachments_);
  if (graphs_ != nullptr && backend_->is_training())
    fail("{} replays CUDA graphs, which need it in eval mode", name());
  if (batcher_ != nullptr) return batcher_->forward(std::move(inputs));
  return graphs_ == nullptr ? backend_->call(inputs) : graphs_->run(inputs);
}

void Model::use_cuda_graphs(bool use) {
  graphs_ = use ? std::make_shared<CudaGraphs>(std::bind_front(&ModelBackend::call, backend_),
                                               tensors_of(*this))
                : nullptr;
  use_batcher(batching_);
}

void Model::use_batcher(const std::optional<BatcherOptions>& options) {
  const auto run = [backend = backend_, graphs = graphs_](std::vector<at::Tensor> inputs) {
    return graphs == nullptr ? backend->call(inputs) : graphs->run(inputs);
  };
  batcher_ = options ? std::make_shared<Batcher>(run, *options) : nullptr;
  batching_ = options;
}

bool Model::is_as_loaded() const {
  return origin_ && origin_->resident_bytes == resident_bytes(tensors_of(*this));
}

std::optional<double> Model::load_milliseconds() const {
  return is_as_loaded() ? origin_->milliseconds : std::nullopt;
}

int64_t Model::disk_bytes() const {
  return is_as_loaded() ? origin_->file_bytes
                        : backend_->file_bytes(attachments_, Flavor::kPortable);
}

void Model::set_loaded_from(int64_t file_bytes, std::optional<double> milliseconds) {
  origin_ = {file_bytes, resident_bytes(tensors_of(*this)), milliseconds};
}

}  // namespace torchsmash
