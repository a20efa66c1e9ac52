#include "torchsmash/hub/tokenizer/tokenizer_file.h"

#include <limits>
#include <utility>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash::hub {
namespace {

using Json = nlohmann::json;

/// Builds the settings as JSON values, and streams the vocabulary and merges into compact lists.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  explicit Reader(TokenizerFile& file) : file_(file) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add_number(value); }
  bool number_float(number_float_t value, const string_t&) override { return add_number(value); }
  bool binary(binary_t& value) override { return add(value); }

  bool number_unsigned(number_unsigned_t value) override {
    // Added tokens take the ids after the vocabulary's, and need room.
    constexpr number_unsigned_t kLargestId = std::numeric_limits<int32_t>::max() / 2;
    if (place_ != Place::kVocabulary || value > kLargestId) return add_number(value);
    file_.tokens.push_back(key_);
    file_.ids.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (place_ == Place::kPair) {
      file_.merges.push_back(value);
    } else if (place_ == Place::kScoredToken) {
      file_.ids.push_back(static_cast<int32_t>(file_.tokens.size()));
      file_.tokens.push_back(value);
    } else if (place_ != Place::kMerges) {
      add(value);
    } else if (!value.starts_with("#version")) {
      const size_t space = value.find(' ');
      if (space == string_t::npos || space != value.rfind(' ')) refuse_entry();
      file_.merges.push_back(std::string_view(value).substr(0, space));
      file_.merges.push_back(std::string_view(value).substr(space + 1));
    }
    return true;
  }

  bool key(string_t& value) override {
    key_ = value;
    return true;
  }

  bool start_object(size_t) override { return open(Json::object(), "vocab", Place::kVocabulary); }
  bool end_object() override { return close(); }

  bool start_array(size_t) override {
    if (place_ == Place::kScoredTokens) {
      place_ = Place::kScoredToken;
      pair_start_ = file_.tokens.size();
      return true;
    }
    if (place_ != Place::kMerges) {
      return key_ == "vocab" ? open(Json::array(), "vocab", Place::kScoredTokens)
                             : open(Json::array(), "merges", Place::kMerges);
    }
    place_ = Place::kPair;
    pair_start_ = file_.merges.size();
    return true;
  }

  bool end_array() override {
    if (place_ == Place::kScoredToken) {
      if (file_.tokens.size() != pair_start_ + 1 || file_.scores.size() != pair_start_ + 1)
        refuse_entry();
      place_ = Place::kScoredTokens;
      return true;
    }
    if (place_ != Place::kPair) return close();
    if (file_.merges.size() != pair_start_ + 2) refuse_entry();
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    fail("tokenizer.json is not valid JSON near byte {}", position);
  }

 private:
  enum class Place { kSettings, kVocabulary, kScoredTokens, kScoredToken, kMerges, kPair };

  Json& insert(Json value) {
    if (place_ != Place::kSettings) refuse_entry();
    if (open_.empty()) return file_.settings = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    return parent[key_] = std::move(value);
  }

  bool add(Json value) {
    insert(std::move(value));
    return true;
  }

  template <typename Number>
  bool add_number(Number value) {
    if (place_ != Place::kScoredToken) return add(value);
    file_.scores.push_back(static_cast<double>(value));
    return true;
  }

  /// Enters `container`, which is the table `table` if the model holds it under `table_key`.
  bool open(Json container, std::string_view table_key, Place table) {
    if (open_.size() == kDeepestJson) fail("tokenizer.json is nested too deeply");
    const bool in_model = open_.size() == 2 && open_.back() == &member(file_.settings, "model");
    open_.push_back(&insert(std::move(container)));
    if (in_model && key_ == table_key) place_ = table;
    return true;
  }

  bool close() {
    open_.pop_back();
    place_ = Place::kSettings;
    return true;
  }

  [[noreturn]] void refuse_entry() const {
    if (place_ == Place::kVocabulary) fail("tokenizer.json: the token {:?} has no valid id", key_);
    if (place_ == Place::kScoredTokens || place_ == Place::kScoredToken)
      fail("tokenizer.json: each entry of a Unigram vocab must be a token and its score");
    fail("tokenizer.json: each merge must be a pair of tokens");
  }

  TokenizerFile& file_;
  std::vector<Json*> open_;
  std::string key_;
  Place place_ = Place::kSettings;
  size_t pair_start_ = 0;
};

}  // namespace

TokenizerFile parse_tokenizer_file(std::string_view text) {
  TokenizerFile file;
  Reader reader(file);
  Json::sax_parse(text, &reader);
  return file;
}

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

uint32_t count_in(const Json& object, const char* key, uint32_t otherwise) {
  const Json& value = member(object, key);
  if (value.is_null()) return otherwise;
  if (!value.is_number_unsigned() || value > UINT32_MAX)
    fail("tokenizer.json: {} cannot be {}", key, shown(value));
  return value;
}

std::vector<Json> steps_of(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (member(stage, "type") != "Sequence") return std::vector<Json>(1, stage);
  std::vector<Json> steps;
  for (const Json& part : stage.at(list)) {
    for (Json& step : steps_of(part, list)) steps.push_back(std::move(step));
    constexpr size_t kMaxSteps = 64;  // Each pre-tokenizer calls the next.
    if (steps.size() > kMaxSteps) fail("tokenizer.json has more than {} {}", kMaxSteps, list);
  }
  return steps;
}

}  // namespace torchsmash::hub
