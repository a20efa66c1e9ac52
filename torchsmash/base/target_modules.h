#pragma once

#include <string>
#include <vector>

namespace torchsmash {

/// Selects weights by globs (`*`, `?`, `[abc]`, `[a-c]`, `[!a]`), in which `*` also matches dots.
///
/// A glob must match the whole path of a weight's module (`layers.0.fc`), or the weight's whole
/// name (`layers.0.fc.weight`). A weight is selected if `include` is empty or matches one of its
/// names, and `exclude` matches none. A glob that matches no parameter is an error.
struct TargetModules {
  std::vector<std::string> include;
  std::vector<std::string> exclude;

  bool operator==(const TargetModules&) const = default;
};

}  // namespace torchsmash
