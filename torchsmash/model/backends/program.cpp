// The backend of a `.pt2` program, and the members of `Model` that are about it.
#include "torchsmash/pt2/program.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/backends/graph_layers.h"
#include "torchsmash/pt2/rewrites.h"
#include "torchsmash/pt2/weight_uses.h"

namespace torchsmash {

class ProgramBackend final : public ModelBackend {
 public:
  explicit ProgramBackend(Program program) : program_(std::move(program)) {}

  const Program& program() const { return program_; }

  std::string name() const override { return "ExportedProgram"; }
  std::string method() const override { return program_.method_; }
  bool is_training() const override { return false; }
  void train() const override {}  // The export has fixed the mode.
  bool has_graph() const override { return true; }
  void allow_resizing() const override { archive().rewrite(pt2::free_depthwise_widths); }

  std::vector<ModuleTensor> tensors() const override {
    std::vector<ModuleTensor> found;
    std::map<const c10::TensorImpl*, size_t> places;
    std::map<std::string, size_t> owners;
    for (const std::shared_ptr<const pt2::Method>& each : archive().methods) {
      for (const std::string& name : each->held_names()) {
        if (name.empty()) continue;
        const pt2::Held& held = each->tensors().at(name);
        const auto [place, is_new] =
            places.try_emplace(held.tensor.unsafeGetTensorImpl(), found.size());
        if (is_new) found.push_back({.holders = {held.tensor}});
        ModuleTensor& entry = found[place->second];
        entry.is_parameter = entry.is_parameter || held.is_parameter;
        const auto [owner, is_free] = owners.try_emplace(name, place->second);
        // Two programs may have different tensors of one name.
        if (is_new && !is_free) entry.names.push_back(each->name() + '.' + name);
        if (is_free || is_new) entry.names.push_back(name);
      }
    }
    return found;
  }

  std::vector<Layer> layers(const Model& /*model*/, const DataModule& /*data*/) const override {
    return layers_from_uses(tensors(), pt2::find_uses(archive()));
  }

  c10::IValue call(std::vector<at::Tensor>& inputs) const override {
    return own().call(leaves_of(inputs),
                      original_ == nullptr ? pt2::Caller::kApplication : pt2::Caller::kCompression);
  }

  int64_t fitting_batch(const std::vector<at::Tensor>& inputs, int64_t samples) const override {
    const pt2::InputCheck& check = own().input_check();
    return check.fitting_batch(inputs.empty() ? check.example(at::kMeta) : leaves_of(inputs),
                               samples);
  }

  std::function<void()> enter_eval_mode() const override {
    if (original_ != nullptr) return [] {};
    return [program = program_] { program.reset_step_cache(); };
  }

  std::shared_ptr<const ModelBackend> working_copy(const Rewrite& rewrite) const override {
    Program copy = with_archive(archive());
    copy.archive_->rewrite(pt2::fold_parametrizations);
    auto result = std::make_shared<ProgramBackend>(rewrite ? rewrite(Model(copy)).program() : copy);
    result->original_ = program_.archive_;
    return result;
  }

  void commit() const override { original_->methods = archive().methods; }

  Model compiled() const override {
    const Program copy = with_archive(archive());
    copy.archive_->rewrite(pt2::fold_batch_norms);
    return copy;
  }

  Model with_step_cache(const TargetModules& blocks, int64_t interval) const override {
    const Program copy = with_archive(archive());
    copy.archive_->rewrite([&](const pt2::Method& each) -> std::optional<pt2::Document> {
      if (&each != &own()) return std::nullopt;
      return pt2::add_step_cache(each, blocks, interval);
    });
    return copy;
  }

  Model other_method(const std::string& name) const override { return program_.method(name); }

  int64_t file_bytes(const Attachments& attachments, Flavor flavor) const override {
    int64_t total = 0;
    pt2::write_archive(to_save(attachments, flavor), /*is_export=*/false,
                       [&](std::span<const std::byte> bytes) { total += std::ssize(bytes); });
    return total;
  }

  void save(const std::filesystem::path& path, const Attachments& attachments, Flavor flavor,
            bool is_export) const override {
    pt2::save_archive(to_save(attachments, flavor), path, is_export);
  }

  std::vector<std::string> other_methods() const override {
    std::vector<std::string> names = program_.methods();
    std::erase(names, own().name());
    return names;
  }

  std::vector<std::string> input_names() const override {
    std::vector<std::string> names;
    for (const pt2::ExpectedInput& input : own().input_check().expected()) {
      if (input.kind != pt2::ExpectedInput::Kind::kConstant) names.push_back(input.path);
    }
    return names;
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> all;
    if (const std::string op = pt2::find_uses(archive()).training_op; !op.empty()) {
      all.push_back(
          fmt::format("the model was exported in training mode, and its {} stays so; call eval() "
                      "and export it again",
                      op));
    }
    for (const std::shared_ptr<const pt2::Method>& each : archive().methods) {
      if (const std::string& text = each->input_check().unknown_condition(); !text.empty()) {
        all.push_back(fmt::format(
            "torchsmash cannot check the condition {:.200}, so it takes only the example's sizes",
            text));
      }
    }
    return all;
  }

  std::map<std::string, int64_t> fused_ops() const override { return own().fused_ops(); }

  std::vector<std::string> code() const override {
    return names_of(archive().methods, &pt2::Method::text);
  }

 private:
  pt2::Archive& archive() const { return *program_.archive_; }
  const pt2::Method& own() const { return archive().method(program_.method_); }

  Program with_archive(const pt2::Archive& contents) const {
    return {std::make_shared<pt2::Archive>(contents), program_.method_};
  }

  pt2::Archive to_save(const Attachments& attachments, Flavor flavor) const {
    if (flavor != Flavor::kPortable)
      fail("only TorchScript has a runtime flavor; a .pt2 file has one form");
    pt2::Archive copy = archive();
    copy.attachments = attachments;
    return copy;
  }

  /// Gives the tensors to the inputs that the export did not fix, in order.
  c10::Stack leaves_of(const std::vector<at::Tensor>& inputs) const {
    using enum pt2::ExpectedInput::Kind;
    std::vector<std::optional<c10::IValue>> leaves;
    size_t next = 0;
    for (const pt2::ExpectedInput& expected : own().input_check().expected()) {
      std::optional<c10::IValue>& leaf = leaves.emplace_back();
      if (expected.kind == kConstant || next == inputs.size()) continue;
      const at::Tensor& input = inputs[next++];
      if (!input.defined()) continue;
      leaf = expected.kind == kSize ? c10::IValue(input.flatten()[0].item()) : input;
    }
    if (next < inputs.size())
      fail("the program takes {} inputs ({}), not {}", next, fmt::join(input_names(), ", "),
           inputs.size());
    return own().completed(std::move(leaves));
  }

  Program program_;
  std::shared_ptr<pt2::Archive> original_;  ///< Set in a working copy.
};

Model::Model(const Program& program)
    : backend_(std::make_shared<ProgramBackend>(program)), attachments_(program.attachments()) {}

Model Model::from_program(const std::filesystem::path& path, const std::string& method,
                          c10::Device device) {
  const Stopwatch loading;
  Model model(load_program(path, method, device));
  model.name_ = path.string();
  model.use_batcher(BatcherOptions::saved_in(model.attachments_));
  model.set_loaded_from(static_cast<int64_t>(std::filesystem::file_size(path)),
                        loading.milliseconds());
  return model;
}

Program Model::program() const {
  const auto* backend = dynamic_cast<const ProgramBackend*>(backend_.get());
  if (backend == nullptr) fail("{} is not a .pt2 program", name());
  return backend->program();
}

}  // namespace torchsmash
