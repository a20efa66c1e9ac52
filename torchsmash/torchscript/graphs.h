// Walking and copying TorchScript modules.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <vector>

namespace torchsmash {

namespace jit = torch::jit;

/// Returns every node of one kind, including those in nested blocks and in the graphs of forks.
std::vector<jit::Node*> nodes_of(jit::Graph& graph, c10::Symbol kind);

/// A TorchScript class, with its instances.
struct ScriptClass {
  c10::ClassTypePtr type;
  std::vector<jit::Module> instances;

  /// Returns the class's methods and hooks.
  std::vector<jit::GraphFunction*> functions() const;
};

/// Returns the classes of `root` and of every module below it, parents first.
std::vector<ScriptClass> classes_of(const jit::Module& root);

/// Returns the methods and hooks of all of `classes`.
std::vector<jit::GraphFunction*> functions_of(const std::vector<ScriptClass>& classes);

bool has_hooks(const jit::Module& module);

/// Copies modules, classes and graphs so that they can be edited freely, and shares the tensors.
/// Unlike `Module::clone`, it keeps class names, hooks and shared submodules, and runs none of
/// their code. Functions that take a module are inlined, so that only methods read attributes.
jit::Module copy_structure(const jit::Module& root);

/// Makes every holder of `target` see `source` instead.
void replace_contents(const jit::Module& target, const jit::Module& source);

/// Turns the optimizer off for functions that have not run yet. Its fuser reads the memory of
/// tensors itself, and so would miss a mask and fail on a packed weight.
void run_unoptimized(const jit::Module& root);

/// Unlike `Module::eval`, this takes frozen modules too, which have no mode.
void set_eval_mode(const jit::Module& root);

}  // namespace torchsmash
