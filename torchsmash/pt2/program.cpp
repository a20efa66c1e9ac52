#include "torchsmash/pt2/program.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/pt2/archive.h"

namespace torchsmash {

c10::IValue Program::forward(const std::vector<c10::IValue>& inputs,
                             const NamedInputs& named) const {
  const pt2::Method& own = archive_->method(method_);
  return own.call(own.completed(own.call_shape().flatten(inputs, named)),
                  pt2::Caller::kApplication);
}

std::vector<std::string> Program::input_names() const {
  return archive_->method(method_).call_shape().input_paths();
}

std::map<std::string, at::Tensor> Program::tensors() const {
  std::map<std::string, at::Tensor> all;
  for (const auto& [name, held] : archive_->method(method_).tensors()) all[name] = held.tensor;
  return all;
}

std::vector<std::string> Program::methods() const {
  return names_of(archive_->methods, &pt2::Method::name);
}

Program Program::method(const std::string& name) const {
  return {archive_, archive_->method(name).name()};
}

std::map<std::string, std::string> Program::extra_files() const {
  constexpr std::string_view kFolder = "extra/";
  std::map<std::string, std::string> files;
  for (const auto& [name, bytes] : *archive_->records) {
    if (name.starts_with(kFolder)) files[name.substr(kFolder.size())] = bytes;
  }
  return files;
}

const Attachments& Program::attachments() const { return archive_->attachments; }

void Program::reset_step_cache() const { archive_->method(method_).reset_step_cache(); }

void Program::set_step_cache_interval(int64_t interval) const {
  const pt2::Method& own = archive_->method(method_);
  if (!own.has_step_cache())
    fail("the program has no step cache; the algorithm step_cache adds one");
  own.reset_step_cache(interval);
}

void Program::save(const std::filesystem::path& path) const {
  pt2::save_archive(*archive_, path, /*is_export=*/false);
}

Program load_program(const std::filesystem::path& path, const std::string& method,
                     c10::Device device) {
  auto archive = std::make_shared<pt2::Archive>(pt2::read_archive(path, device));
  if (!method.empty()) archive->method(method);
  return {std::move(archive), method};
}

}  // namespace torchsmash
