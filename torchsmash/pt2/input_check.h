// A graph is right only for the inputs that it was exported for, and nothing in it checks them.
#pragma once

#include "torchsmash/pt2/schema.h"
#include "torchsmash/pt2/size_formula.h"

namespace torchsmash::pt2 {

/// What a program expects of one leaf of its arguments.
struct ExpectedInput {
  enum class Kind { kTensor, kSize, kConstant };

  struct Size {
    int64_t example = 0;
    std::optional<SizeFormula> formula = {};  ///< Empty for a fixed size.
  };

  Kind kind = Kind::kConstant;
  std::string path = {};
  c10::IValue constant = {};
  at::ScalarType type = at::kLong;
  std::vector<Size> sizes = {};  ///< An int input has its value as its one size.

  /// The example's layout, if that was dense. Export drops a `contiguous` that had nothing to do.
  std::optional<at::MemoryFormat> format = {};
};

class InputCheck {
 public:
  InputCheck() = default;

  /// `arguments` are the serialized graph's inputs for the leaves that `paths` name.
  InputCheck(const json& program, const std::vector<const json*>& arguments,
             const std::vector<std::string>& paths);

  const std::vector<ExpectedInput>& expected() const { return expected_; }

  /// A condition that cannot be evaluated, or else empty. If there is one, only the example's sizes
  /// are accepted.
  const std::string& unknown_condition() const { return unknown_condition_; }

  /// Returns what is wrong with the leaves of a call, or an empty string.
  std::string problem_with(c10::ArrayRef<c10::IValue> leaves) const;

  /// Returns leaves like the example's, filled with ones.
  c10::Stack example(c10::Device device) const;

  /// Returns the batch size to which a batch of `samples` should be padded or split. The leaves
  /// give the other sizes.
  int64_t fitting_batch(c10::Stack leaves, int64_t samples) const;

 private:
  struct Range {
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };

  struct Guard {
    std::string text;
    SizeFormula formula;
  };

  ExpectedInput expectation_of(const json& graph, const json& argument);
  ExpectedInput::Size size_of(const json& size);
  std::string problem_with_sizes(const std::vector<std::vector<int64_t>>& shapes) const;
  std::string problem_with_size(const ExpectedInput::Size& expected, int64_t size,
                                Symbols& symbols) const;

  std::vector<ExpectedInput> expected_;
  std::map<std::string, Range> ranges_;
  std::vector<Guard> guards_;
  std::string unknown_condition_;
};

}  // namespace torchsmash::pt2
