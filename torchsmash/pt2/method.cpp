#include "torchsmash/pt2/method.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/StringUtil.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/thread_mode.h"
#include "torchsmash/graph/executor.h"
#include "torchsmash/pt2/lowering.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash::pt2 {
namespace {

constexpr int kSchemaMajor = 8;

void copy_back(const Node& /*node*/, c10::Stack& stack) {
  const at::NoGradGuard no_grad;
  stack[0].toTensor().copy_(stack[1].toTensor());
}

/// glibc gives free pages back to the system beyond twice the largest block that was ever freed. If
/// that was small, each call pays for new pages. One large block, which is never touched, ends
/// that.
void keep_freed_pages() {
  constexpr size_t kBytes = size_t{16} << 20U;
  static std::once_flag once;
  std::call_once(once, [] { c10::GetCPUAllocator()->allocate(kBytes).clear(); });
}

bool have_same_values(const at::Tensor& a, const at::Tensor& b) {
  return payload_of(a) == nullptr && payload_of(b) == nullptr && a.dtype() == b.dtype() &&
         a.strides() == b.strides() && a.equal(b);
}

}  // namespace

std::vector<std::string> modules_of(const json& node) {
  const json& stack = optional_member(optional_member(node, "metadata"), "nn_module_stack");
  std::vector<std::string> paths;
  if (stack.is_null()) return paths;
  for (const std::string_view entry : c10::split(text_of(stack), ';')) {
    const auto fields = c10::split(entry, ',');  // A key, the path and the class.
    if (fields.size() == 3 && !fields[1].empty()) paths.emplace_back(fields[1]);
  }
  return paths;
}

Method::Method(const Document& document, c10::Device device)
    : name_(document.name), tensors_(document.tensors), step_cache_(document.step_cache) {
  const json& program = document.program;
  if (const json& major = program.at("schema_version").at("major"); major != kSchemaMajor)
    fail("its export schema has version {:.20}, and torchsmash reads version {}", major.dump(),
         kSchemaMajor);
  text_ = program.dump();
  const json& module = program.at("graph_module");
  for (const json& spec : items_of(module.at("signature").at("input_specs"))) {
    const std::string* name = held_name_of(spec);
    if (name != nullptr && (name->empty() || !tensors_.contains(*name)))
      fail("it is damaged: it lacks the tensor {:?}", *name);
    held_names_.push_back(name == nullptr ? "" : *name);
    held_inputs_.push_back(name == nullptr ? c10::IValue() : tensors_.at(*name).tensor);
  }
  graph_ = lower_graph(module.at("graph"), device);
  call_shape_ = CallShape(module);
  read_inputs(program);
  read_outputs(module);
  is_written_ = written_inputs(graph_);
  for (size_t i = 0; i < is_written_.size(); ++i)
    has_state_ = has_state_ || (is_written_[i] && !held_names_[i].empty());
  if (step_cache_.is_null()) return;
  const auto blocks = step_cache_.at("blocks").get<std::set<std::string>>();
  std::vector<bool> is_in_block;
  for (const json& node : module["graph"]["nodes"]) {
    is_in_block.push_back(std::ranges::any_of(
        modules_of(node), [&](const std::string& path) { return blocks.contains(path); }));
  }
  is_in_block.resize(graph_.nodes.size());
  steps_ =
      std::make_unique<CachedSteps>(graph_, is_in_block, integer_of(step_cache_.at("interval")));
}

void Method::read_inputs(const json& program) {
  const json::array_t& all = items_of(program.at("graph_module").at("graph").at("inputs"));
  if (all.size() != held_names_.size() ||
      std::cmp_not_equal(std::ranges::count(held_names_, ""), call_shape_.input_paths().size()))
    fail("it is damaged: its signature and its graph have different inputs");
  std::vector<const json*> arguments;
  for (size_t i = 0; i < all.size(); ++i) {
    if (held_names_[i].empty()) arguments.push_back(&all[i]);
  }
  input_check_ = InputCheck(program, arguments, call_shape_.input_paths());
}

// A functional graph returns the new values of what it mutates, which become writes here.
void Method::read_outputs(const json& module) {
  const json& specs = module.at("signature").at("output_specs");
  const json& metas = module.at("graph").at("tensor_values");
  std::vector<Operand> outputs = std::exchange(graph_.outputs, {});
  if (items_of(specs).size() != outputs.size())
    fail("it is damaged: its signature and its graph have different outputs");
  std::map<std::string, ValueId> targets;
  for (size_t i = 0; i < held_names_.size(); ++i) {
    const ValueId input = graph_.inputs[i];
    targets[held_names_[i].empty() ? "input " + graph_.names[input] : held_names_[i]] = input;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto [tag, fields] = Tagged(specs[i]);
    if (tag == "user_output") {
      const std::optional<ValueId> value = outputs[i].value;
      const auto meta = value ? metas.find(graph_.names[*value]) : metas.end();
      output_formats_.push_back(meta == metas.end() ? std::nullopt : dense_format(*meta));
      graph_.outputs.push_back(std::move(outputs[i]));
      continue;
    }
    if (!tag.ends_with("_mutation"))
      fail("it has an output of the kind {:?}, which torchsmash cannot run", tag);
    const std::string& name = text_of(fields.at(tag.substr(0, tag.rfind('_')) + "_name"));
    const auto target = targets.find(tag == "user_input_mutation" ? "input " + name : name);
    if (target == targets.end()) fail("it is damaged: it writes to {:?}, which it lacks", name);
    Node copy = dispatcher_node(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""));
    copy.run = copy_back;
    copy.operands = {{.value = target->second}, std::move(outputs[i]), {.literal = false}};
    graph_.nodes.push_back(std::move(copy));
  }
  if (graph_.outputs.size() != call_shape_.output_count())
    fail("it is damaged: its out_spec and its graph have different outputs");
  plan_lifetimes(graph_);
}

Document Method::document() const {
  Document result{name_, json::parse(text_), tensors_, step_cache_};
  const std::scoped_lock lock(state_mutex_);
  if (steps_ != nullptr) result.step_cache["interval"] = steps_->interval();
  return result;
}

void Method::share_tensors_of(const Method& other) {
  if (has_state_ || other.has_state_) return;
  std::map<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, at::Tensor> equals;
  for (const auto& [name, held] : tensors_) {
    const auto same = other.tensors_.find(name);
    if (same != other.tensors_.end() && have_same_values(held.tensor, same->second.tensor))
      equals.emplace(held.tensor.getIntrusivePtr(), same->second.tensor);
  }
  for (auto& [name, held] : tensors_) {
    const auto same = equals.find(held.tensor.getIntrusivePtr());
    if (same != equals.end()) held.tensor = same->second;
  }
  for (size_t i = 0; i < held_names_.size(); ++i) {
    if (!held_names_[i].empty()) held_inputs_[i] = tensors_.at(held_names_[i]).tensor;
  }
}

c10::Stack Method::completed(std::vector<std::optional<c10::IValue>> leaves) const {
  c10::Stack all;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const ExpectedInput& expected = input_check_.expected()[i];
    if (!leaves[i] && expected.kind != ExpectedInput::Kind::kConstant)
      fail("the input '{}' is missing; the program takes {}", expected.path,
           fmt::join(call_shape_.input_paths(), ", "));
    all.push_back(std::move(leaves[i]).value_or(expected.constant));
  }
  return all;
}

c10::IValue Method::call(c10::Stack leaves, Caller caller) const {
  if (const std::string problem = input_check_.problem_with(leaves); !problem.empty())
    fail("{}", problem);
  c10::Stack inputs = held_inputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_copies;
  for (size_t i = 0, leaf = 0; i < inputs.size(); ++i) {
    if (!held_names_[i].empty()) continue;
    const std::optional<at::MemoryFormat> format = input_check_.expected()[leaf].format;
    inputs[i] = std::move(leaves[leaf++]);
    if (!format || inputs[i].toTensor().is_contiguous(*format)) continue;
    const at::Tensor given = inputs[i].toTensor();
    inputs[i] = given.contiguous(*format);
    if (is_written_[i]) written_copies.emplace_back(given, inputs[i].toTensor());
  }
  const bool reuses_steps = caller == Caller::kApplication && steps_ != nullptr;
  std::unique_lock lock(state_mutex_, std::defer_lock);
  if (reuses_steps || (has_state_ && caller == Caller::kApplication)) lock.lock();
  const bool may_fuse =
      caller == Caller::kApplication || ThreadMode::has(ThreadMode::kQualityCheck);
  const bool fuses = may_fuse && steps_ == nullptr && OptimizedGraph::suits(inputs);
  if (!fuses) keep_freed_pages();
  const ThreadMode per_token(ThreadMode::kPerToken);
  c10::Stack outputs = reuses_steps ? steps_->run(std::move(inputs))
                       : fuses      ? run_optimized(std::move(inputs))
                                    : run_graph(graph_, std::move(inputs));
  for (const auto& [given, copy] : written_copies) given.copy_(copy);
  return call_shape_.nest(std::move(outputs));
}

const OptimizedGraph& Method::optimized() const {
  std::call_once(optimizing_, [&] {
    optimized_ = std::make_unique<OptimizedGraph>(
        graph_, c10::fmap(held_names_, [](const std::string& name) { return !name.empty(); }));
  });
  return *optimized_;
}

c10::Stack Method::run_optimized(c10::Stack inputs) const {
  c10::Stack outputs = optimized().run(std::move(inputs));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const std::optional<at::MemoryFormat>& format = output_formats_[i];
        format && outputs[i].isTensor())
      outputs[i] = in_format(outputs[i].toTensor(), *format);
  }
  return outputs;
}

FusedOps Method::fused_ops() const {
  const at::NoGradGuard no_grad;
  return steps_ == nullptr && OptimizedGraph::suits(held_inputs_) ? optimized().fused_ops()
                                                                  : FusedOps();
}

void Method::reset_step_cache(std::optional<int64_t> interval) const {
  const std::scoped_lock lock(state_mutex_);
  if (steps_ != nullptr) steps_->set_interval(interval.value_or(steps_->interval()));
}

}  // namespace torchsmash::pt2
