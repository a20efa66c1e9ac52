#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/base/target_modules.h"
#include "torchsmash/config/plan.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/data/processor.h"
#include "torchsmash/data/tokenizer.h"
#include "torchsmash/distributed/processes.h"

namespace torchsmash {

/// Registers a custom algorithm by its name, for every config in this process. It runs after the
/// built-in algorithms of its stage. See examples/custom_algorithm.cpp.
void register_algorithm(Algorithm algorithm);

/// Says which algorithms `smash` runs, on which weights, and with what data.
///
/// Every change is validated at once, and one that throws leaves the config unchanged.
class SmashConfig {
 public:
  /// An algorithm with the options that were given.
  struct Step {
    std::string algorithm;
    nlohmann::json options;

    bool operator==(const Step&) const = default;
  };

  /// The proxy that `config[key]` returns. It reads through `get` and writes through `set`.
  class Entry {
   public:
    Entry(const Entry&) = delete;
    // NOLINTNEXTLINE(misc-unconventional-assign-operator): it assigns to the config.
    void operator=(const nlohmann::json& value) const { config_.set(key_, value); }
    Entry operator[](std::string_view option) const {
      return {config_, key_ + '.' + std::string(option)};
    }
    nlohmann::json value() const { return config_.get(key_); }

    template <typename T>
    T get() const {
      return value().get<T>();
    }

    template <typename T>
    bool operator==(const T& other) const {
      return value() == nlohmann::json(other);
    }

    friend std::ostream& operator<<(std::ostream& out, const Entry& entry) {
      return out << entry.value();
    }

   private:
    friend class SmashConfig;
    Entry(SmashConfig& config, std::string key) : config_(config), key_(std::move(key)) {}

    SmashConfig& config_;
    std::string key_;
  };

  /// Adds an algorithm by name. Options may also follow the name, as in "rtn:bits=8,exclude=head".
  /// An algorithm may be added again for other weights.
  SmashConfig& add(std::string_view algorithm, const nlohmann::json& options = nullptr);

  /// Adds an algorithm by its typed options, such as `Rtn{.bits = 8}`.
  template <DeclaresOptions Options>
  SmashConfig& add(const Options& options) {
    return add(Options::kName, given_options(options));
  }

  /// A key is an algorithm ("rtn"), one of its options ("rtn.bits" or "rtn_bits"), or a setting:
  /// "strict" or "target_modules". An algorithm reads as all its options, defaults included.
  nlohmann::json get(std::string_view key) const;

  /// Adds the algorithm if necessary. The key of an algorithm itself takes an object of options,
  /// true to add it, or false to remove it.
  SmashConfig& set(std::string_view key, const nlohmann::json& value);

  /// Whether `get` would succeed: false for an unknown key, and for an algorithm not added.
  bool contains(std::string_view key) const;

  Entry operator[](std::string_view key) { return {*this, std::string(key)}; }
  nlohmann::json operator[](std::string_view key) const { return get(key); }

  const std::vector<Step>& steps() const { return steps_; }

  /// Restricts every algorithm, in addition to its own `target_modules`.
  const TargetModules& target_modules() const { return target_modules_; }
  SmashConfig& set_target_modules(TargetModules targets);

  /// In strict mode, any remark on a chosen weight is an error: a skip, a guess or a substitute
  /// format.
  bool strict() const { return strict_; }
  SmashConfig& set_strict(bool strict);

  /// Sets the calibration data. `smash` also runs the first batches to see how each weight is used.
  SmashConfig& add_data(DataModule data);

  /// Reads the data from a text file. Call `add_tokenizer` first.
  SmashConfig& add_data(const std::filesystem::path& text_file, const TextOptions& options = {});

  /// The tokenizer and the processor are saved with the model. Each batch goes through the
  /// processor before the model.
  SmashConfig& add_tokenizer(std::shared_ptr<const Tokenizer> tokenizer);
  SmashConfig& add_processor(std::shared_ptr<const Processor> processor);

  /// Replays a mixed-precision plan instead of searching, and adds `mixed_precision` if necessary.
  SmashConfig& set_plan(Plan plan);
  const std::optional<Plan>& plan() const { return plan_; }

  /// Measures how far a changed model's output is from the original's. `mixed_precision` uses it
  /// instead of its own measures, and drops a candidate for which it returns NaN.
  using Distance = std::function<double(const at::Tensor& original, const at::Tensor& changed)>;
  SmashConfig& set_distance(Distance distance);
  const Distance& distance() const { return distance_; }

  /// The processes split the calibration batches among them, and all end with the same weights.
  SmashConfig& set_processes(Processes processes) {
    processes_ = std::move(processes);
    return *this;
  }
  const Processes& processes() const { return processes_; }

  /// Each calibrated weight is written to `folder` once it is done, and a later run with the same
  /// model, config and data takes it from there. `SmashedModel::save` removes those files.
  SmashConfig& set_resume_folder(std::filesystem::path folder) {
    resume_folder_ = std::move(folder);
    return *this;
  }
  const std::filesystem::path& resume_folder() const { return resume_folder_; }

  /// Returns the data with the processor applied, if one was added, so it suits a `Task` too.
  DataModule data() const {
    return processor_ == nullptr ? data_ : data_.with_processor(processor_);
  }
  const std::shared_ptr<const Tokenizer>& tokenizer() const { return tokenizer_; }
  const std::shared_ptr<const Processor>& processor() const { return processor_; }

  /// Serializes the algorithms, `target_modules` and `strict`. `==` compares those too.
  nlohmann::json to_json() const;
  bool operator==(const SmashConfig& other) const { return to_json() == other.to_json(); }

  /// Reads what `to_json` writes, or an object of keys for `set`.
  static SmashConfig from_json(const nlohmann::json& json);
  static SmashConfig from_file(const std::filesystem::path& path);

 private:
  std::vector<Step> steps_;
  TargetModules target_modules_;
  bool strict_ = false;
  DataModule data_;
  std::optional<Plan> plan_;
  Distance distance_;
  Processes processes_;
  std::filesystem::path resume_folder_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::shared_ptr<const Processor> processor_;
};

}  // namespace torchsmash
