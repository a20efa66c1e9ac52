#include "torchsmash/model/private_randomness.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

namespace torchsmash {
namespace {

/// LibTorch registers nothing for this key, which is meant for thread-local modes.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Made on first use, so that a thread that inherits the key has one too.
thread_local std::optional<at::Generator> own_generator;

bool is_generator(const c10::Argument& argument) {
  return argument.type()->isSubtypeOf(c10::OptionalType::create(c10::GeneratorType::get()));
}

void draw_privately(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  c10::IValue& generator =
      *(stack->end() - (arguments.end() - std::ranges::find_if(arguments, is_generator)));
  if (keys.highestBackendKey() == c10::BackendComponent::CPUBit &&
      (generator.isNone() || !generator.toGenerator().defined())) {
    if (!own_generator) own_generator = at::detail::createCPUGenerator(0);
    generator = *own_generator;
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

/// Ops without such an argument, like `rand` and `dropout`, draw through those with one.
c10::DispatchKey intercept_random_ops() {
  using torch::Library;
  static Library others(Library::IMPL, "_", kKey, __FILE__, __LINE__);
  static Library random(Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFallthrough());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" &&
        std::ranges::any_of(op->schema().arguments(), is_generator)) {
      random.impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<draw_privately>());
    }
  }
  return kKey;
}

c10::DispatchKey registered_key() {
  static const c10::DispatchKey key = intercept_random_ops();
  return key;
}

}  // namespace

PrivateRandomness::PrivateRandomness()
    : outer_(std::exchange(own_generator, std::nullopt)), included_(registered_key()) {}

PrivateRandomness::~PrivateRandomness() { own_generator = std::move(outer_); }

}  // namespace torchsmash
