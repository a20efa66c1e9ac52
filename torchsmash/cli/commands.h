// The commands' implementations, separate from argument parsing.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/base/target_modules.h"

namespace torchsmash::cli {

struct Common {
  bool json = false;
  ProgressCallback progress;
  std::vector<std::string> libraries = {};  ///< The paths given to `--load-library`.
  std::string device = "cpu";
  std::optional<std::string> dtype = {};  ///< The compute dtype of a language or speech model.
  std::optional<int> kv_bits = {};
  bool force = false;  ///< Lets an output replace a file that the command did not write.
  /// The process's rank among torchrun's processes on this machine. The device "cuda" means the GPU
  /// with this index.
  int local_rank = 0;
  std::map<std::string, std::string> exported = {};  ///< The program that stands for an id.
};

struct DataArguments {
  std::optional<std::string> path;
  std::optional<int64_t> context;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> max_samples;
  std::optional<std::string> processor;
  std::optional<int64_t> ignored_label;
};

struct SmashArguments {
  std::string model;
  std::string output;
  std::vector<std::string> algorithms;
  std::optional<std::string> config;
  DataArguments data;
  TargetModules targets;
  std::optional<std::string> max_size;
  std::optional<std::string> max_drop;
  std::optional<std::string> export_target;
  std::optional<std::string> save_plan;
  std::optional<std::string> resume_folder;
  std::optional<std::string> flavor;
  std::vector<std::string> reports;
  std::string method;
  std::optional<int64_t> class_axis;
  bool dry_run = false;
  bool strict = false;
  bool verbose = false;
};

struct EvalArguments {
  std::vector<std::string> models;
  DataArguments data;
  std::vector<std::string> metrics;
  std::string method;
  std::string output;
  std::optional<int64_t> class_axis;
  std::vector<std::string> reports;
  bool profile = false;
};

struct CollectArguments {
  std::string model;
  std::string statistic = "max";
  DataArguments data;
  std::optional<double> target_sparsity;
  bool per_channel = false;
  TargetModules targets;
  std::string method;
  std::optional<std::string> output;
};

struct ExportArguments {
  std::string model;
  std::string output;
  std::string to;
};

struct GenerateArguments {
  std::string model;
  std::optional<std::string> prompt;
  bool chat = false;
  std::optional<std::string> system;
  std::string chat_template;
  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;
};

struct TranscribeArguments {
  std::string model;
  std::vector<std::string> files;
  std::string language;
  int64_t beams = 1;
  bool timestamps = false;
};

void set_threads(int count);

/// Loads a shared library that registers a model's own ops.
void load_library(const std::string& path);

/// Prints warnings to standard error.
void warn(const std::vector<std::string>& warnings);

/// Prints JSON to standard output, with invalid UTF-8 replaced.
void print(const nlohmann::json& value);

void run_smash(SmashArguments arguments, Common common);
void run_eval(EvalArguments arguments, Common common);
void run_collect(const CollectArguments& arguments, const Common& common);
void run_inspect(const std::string& model, const Common& common);
void run_export(const ExportArguments& arguments, const Common& common);
void run_generate(const GenerateArguments& arguments, const Common& common);
void run_transcribe(const TranscribeArguments& arguments, const Common& common);
void run_algorithms(const Common& common);

/// The hidden command with which `eval` measures memory in a process of its own.
inline constexpr const char* kMemoryCommand = "peak-memory";
void run_peak_memory(const std::string& model, const std::string& inputs, const std::string& method,
                     const Common& common);

}  // namespace torchsmash::cli
