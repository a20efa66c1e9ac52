#include "torchsmash/passes/mixed_precision/request.h"

#include <charconv>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

using nlohmann::json;
using Units = std::map<std::string, double>;

/// A number that is not negative, and a unit among `units`.
std::optional<double> parse_amount(const std::string& text, const Units& units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(normalized(end));
  if (error != std::errc() || unit == units.end()) return std::nullopt;
  constexpr double kLargest = 0x1p62;  // So that it fits an integer.
  const double amount = number * unit->second;
  return amount >= 0 && amount <= kLargest ? std::optional(amount) : std::nullopt;
}

double amount_of(const json& options, const char* key, const Units& units, const char* example) {
  const auto text = options.at(key).get<std::string>();
  if (normalized(text) == "none") return INFINITY;
  if (const std::optional<double> amount = parse_amount(text, units)) return *amount;
  fail("{} must be an amount such as {}, not {:?}", key, example, text);
}

double bytes_of(const json& options, const char* key) {
  static const Units units = {{"", 1},     {"b", 1},        {"bytes", 1},    {"k", 1e3},
                              {"kb", 1e3}, {"m", 1e6},      {"mb", 1e6},     {"g", 1e9},
                              {"gb", 1e9}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}};
  return std::floor(amount_of(options, key, units, "80MB, 1.5 GiB or a number of bytes") + 1e-3);
}

std::optional<QualityGate> gate_of(const std::string& text) {
  if (normalized(text) == "none") return std::nullopt;
  const size_t equals = text.rfind('=');
  const std::optional<double> drop =
      equals == std::string::npos
          ? std::nullopt
          : parse_amount(std::string(trim(text.substr(equals + 1))), {{"", 1}, {"%", 0.01}});
  if (!drop)
    fail("max_drop must be a metric and a loss, as in accuracy=1% or kl_divergence=0.05, not {:?}",
         text);
  return QualityGate{text.substr(0, equals), *drop, text.ends_with('%')};
}

}  // namespace

Request::Request(const json& options)
    : file_bytes(bytes_of(options, "max_size")),
      limits{bytes_of(options, "max_weights"),
             bytes_of(options, "max_activation"),
             bytes_of(options, "max_peak"),
             bytes_of(options, "max_total"),
             amount_of(options, "max_bops",
                       {{"", 1}, {"k", 1e3}, {"m", 1e6}, {"g", 1e9}, {"t", 1e12}}, "50G"),
             amount_of(options, "max_latency", {{"", 1}, {"us", 1e-3}, {"ms", 1}, {"s", 1e3}},
                       "20ms")},
      gate(gate_of(options.at("max_drop").get<std::string>())) {}

bool Request::has_budget() const {
  return gate || std::isfinite(std::min({file_bytes, limits.weights, limits.largest_activation,
                                         limits.peak_activations, limits.total, limits.bops,
                                         limits.milliseconds}));
}

std::vector<std::string> items_of(const json& option) {
  constexpr size_t kMaxItems = 256;
  const std::string text = normalized(option.get<std::string>());
  std::vector<std::string> items;
  for (size_t begin = 0; text != "auto" && begin <= text.size();) {
    const size_t end = std::min(text.find_first_of("/,", begin), text.size());
    const std::string item(trim(text.substr(begin, end - begin)));
    if (std::ranges::count(items, item) == 0) items.push_back(item);
    if (items.size() > kMaxItems) fail("a list may have at most {} items", kMaxItems);
    begin = end + 1;
  }
  return items;
}

json sparsity_keys(const std::string& item) {
  return {{item == "none" || item.find(':') != std::string::npos ? "pattern" : "sparsity", item}};
}

}  // namespace torchsmash
