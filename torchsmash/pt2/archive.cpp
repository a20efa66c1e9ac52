#include "torchsmash/pt2/archive.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash::pt2 {

void Archive::rewrite(const std::function<std::optional<Document>(const Method&)>& edit) {
  for (std::shared_ptr<const Method>& method : std::exchange(methods, {})) {
    if (const std::optional<Document> edited = edit(*method)) {
      add(*edited);
    } else {
      methods.push_back(std::move(method));
    }
  }
}

void Archive::add(const Document& document) {
  auto method = std::make_shared<Method>(document, device);
  for (const std::shared_ptr<const Method>& other : methods) method->share_tensors_of(*other);
  methods.push_back(std::move(method));
}

const Method& Archive::method(const std::string& name) const {
  const auto is_called = [&](std::string_view wanted) {
    return std::ranges::find(methods, wanted, &Method::name);
  };
  auto found = is_called(name.empty() ? "model" : name);
  if (found == methods.end() && (name.empty() || name == "forward"))
    found = methods.size() == 1 ? methods.begin() : is_called("forward");
  if (found != methods.end()) return **found;
  const std::vector<std::string> names = names_of(methods, &Method::name);
  if (!name.empty()) fail_unknown("method", name, names);
  fail("the archive has several programs; name one as the method: {}", fmt::join(names, ", "));
}

}  // namespace torchsmash::pt2
