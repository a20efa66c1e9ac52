#pragma once

#include <memory>
#include <mutex>

#include "torchsmash/graph/cached_steps.h"
#include "torchsmash/graph/optimized/optimized_graph.h"
#include "torchsmash/pt2/call_shape.h"
#include "torchsmash/pt2/document.h"
#include "torchsmash/pt2/input_check.h"

namespace torchsmash::pt2 {

/// Returns the paths of the modules that a serialized node belongs to, outermost first.
std::vector<std::string> modules_of(const json& node);

/// Calibration pauses calls halfway and needs every layer to run, so for it a call takes no lock,
/// reuses no step and, except in the quality check, fuses nothing.
enum class Caller { kApplication, kCompression };

/// One program of an archive, ready to be called from any number of threads.
class Method {
 public:
  Method(const Document& document, c10::Device device);

  /// Returns the form from which this was made, with the same tensors.
  Document document() const;

  const std::string& name() const { return name_; }
  const std::string& text() const { return text_; }
  const std::map<std::string, Held>& tensors() const { return tensors_; }

  /// The graph starts with the document's nodes, and ends with those that update buffers.
  const Graph& graph() const { return graph_; }

  /// For each input of the graph, the name of its held tensor. It is empty for a caller's input.
  const std::vector<std::string>& held_names() const { return held_names_; }
  const CallShape& call_shape() const { return call_shape_; }
  const InputCheck& input_check() const { return input_check_; }

  /// Whether a call changes a held tensor. Such calls run one at a time.
  bool has_state() const { return has_state_; }

  /// Takes the tensors of `other` that have the names and values of its own, unless either changes
  /// them. An archive repeats the weights for each program.
  void share_tensors_of(const Method& other);

  /// Fills in the inputs that the export fixed, and throws if any other is missing.
  c10::Stack completed(std::vector<std::optional<c10::IValue>> leaves) const;

  /// Checks the leaves of the arguments, runs the graph, and nests its outputs.
  c10::IValue call(c10::Stack leaves, Caller caller) const;

  /// Empties the step cache, if there is one, and sets its interval.
  void reset_step_cache(std::optional<int64_t> interval = {}) const;
  bool has_step_cache() const { return steps_ != nullptr; }

  /// Returns what the optimized executor fuses, or nothing if calls do not use it.
  FusedOps fused_ops() const;

 private:
  const OptimizedGraph& optimized() const;
  c10::Stack run_optimized(c10::Stack inputs) const;
  void read_inputs(const json& program);
  void read_outputs(const json& module);

  std::string name_;
  std::string text_;  ///< The program's JSON, which takes ten times the memory when parsed.
  std::map<std::string, Held> tensors_;
  json step_cache_;
  Graph graph_;
  std::vector<std::string> held_names_;
  c10::Stack held_inputs_;  ///< None for each input from the caller.
  std::vector<bool> is_written_;
  CallShape call_shape_;
  InputCheck input_check_;
  bool has_state_ = false;
  std::unique_ptr<CachedSteps> steps_;
  mutable std::mutex state_mutex_;
  std::vector<std::optional<at::MemoryFormat>> output_formats_;
  mutable std::once_flag optimizing_;
  mutable std::unique_ptr<OptimizedGraph> optimized_;
};

}  // namespace torchsmash::pt2
