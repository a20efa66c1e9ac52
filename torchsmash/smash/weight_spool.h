#pragma once

#include <map>
#include <string>
#include <vector>

#include "torchsmash/algorithms/common/weight_rows.h"
#include "torchsmash/io/model_file.h"

namespace torchsmash {

/// Holds compressed weights on disk until all their sizes are known, which a header needs first.
class WeightSpool {
 public:
  explicit WeightSpool(const std::filesystem::path& output) : scratch_(output) {}

  /// Adds the rows of `weight` from `first` on. Row 0 starts it anew.
  void add(const WeightRows& weight, int64_t first, const CompressedWeight& piece);

  /// Returns the whole weight, with placeholders for its parts.
  const CompressedWeight& outline(const std::string& name) const { return outlines_.at(name); }

  /// Forgets a weight, if it was added.
  void remove(const std::string& name);

  /// `contains` and `stream` take the name of a part's tensor.
  bool contains(const std::string& tensor) const { return pieces_.contains(tensor); }
  void stream(const std::string& tensor, const Emit& emit) const;

 private:
  struct Piece {
    int64_t offset;
    int64_t elements;
    at::ScalarType type;
  };

  ScratchFile scratch_;
  std::map<std::string, CompressedWeight> outlines_;
  std::map<std::string, std::vector<Piece>> pieces_;
};

}  // namespace torchsmash
