#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/exporter.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/pipeline/journal.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

SmashConfig config_of(const SmashArguments& arguments) {
  SmashConfig config = arguments.config ? SmashConfig::from_file(*arguments.config) : SmashConfig();
  for (const std::string& algorithm : arguments.algorithms) config.add(algorithm);
  TargetModules targets = config.target_modules();
  std::ranges::copy(arguments.targets.include, std::back_inserter(targets.include));
  std::ranges::copy(arguments.targets.exclude, std::back_inserter(targets.exclude));
  config.set_target_modules(std::move(targets));
  if (arguments.strict) config.set_strict(true);
  if (arguments.max_size) config.set("mixed_precision.max_size", *arguments.max_size);
  if (arguments.max_drop) config.set("mixed_precision.max_drop", *arguments.max_drop);
  if ((arguments.save_plan || arguments.export_target) && !config.contains(MixedPrecision::kName))
    fail("{} is for --max-size, --max-drop or mixed_precision",
         arguments.save_plan ? "--save-plan" : "--for");
  if (arguments.export_target) config.set("mixed_precision.for", *arguments.export_target);
  return config;
}

std::vector<fs::path> inputs_of(const SmashArguments& arguments, const SmashConfig& config) {
  std::vector<fs::path> paths = files_of(arguments.data);
  paths.emplace_back(arguments.config.value_or(""));
  std::ranges::copy(option_files(config), std::back_inserter(paths));
  return paths;
}

struct Smashed {
  SmashReport report;
  int64_t original_file_bytes = 0;
  SmashConfig config;  ///< The config that was actually run.
};

Smashed smash_file(const SmashArguments& arguments, const SmashConfig& config,
                   const Common& common) {
  if (arguments.data.path)
    fail("'{}' has tensors but no architecture, so it cannot run on --data", arguments.model);
  if (!chosen_device(common).is_cpu())
    fail("'{}' has tensors but no architecture, so nothing would run on --device", arguments.model);
  const SmashReport report =
      arguments.dry_run
          ? preview_checkpoint(arguments.model, config, common.progress)
          : smash_checkpoint(arguments.model, arguments.output, config, common.progress).report;
  if (!arguments.dry_run && fs::path(arguments.output).extension().string().starts_with(".pt")) {
    std::cerr << arguments.model
              << "  is a checkpoint, with no code, so the output is a safetensors file.\n";
  }
  std::error_code absent;
  if (fs::exists(fs::path(arguments.model).replace_filename("tokenizer.json"), absent)) {
    std::cerr << "Only the tensors were read. For a model that eval and generate can run, name its "
                 "folder.\n";
  }
  return {report, static_cast<int64_t>(fs::file_size(arguments.model)), Recipe(config).config};
}

Smashed smash_model(const Model& model, const SmashArguments& arguments, const SmashConfig& config,
                    Flavor flavor, const Common& common) {
  const int64_t original_bytes = model.disk_bytes();
  if (arguments.dry_run) return {preview(model, config, common.progress), original_bytes};
  const SmashedModel smashed = smash(model, config, common.progress);
  if (!chosen_device(common).is_cpu()) model.backend().forget_device();
  smashed.save(arguments.output, flavor);
  return {smashed.report(), original_bytes, smashed.config()};
}

Smashed smash_program(Model model, const SmashArguments& arguments, SmashConfig config,
                      const Common& common) {
  const bool is_searched = config.contains(MixedPrecision::kName);
  const std::string flavor = normalized(arguments.flavor.value_or(
      is_searched ? config["mixed_precision.flavor"].get<std::string>() : "portable"));
  if (flavor != "portable" && flavor != "runtime")
    fail_unknown("flavor", flavor, {"portable", "runtime"});
  if (flavor == "runtime" && !model.is_script())
    fail(
        "--flavor runtime is for TorchScript; a .pt2 file has one form, which load_program runs at "
        "full speed");
  if (is_searched && config["mixed_precision.flavor"].get<std::string>() != flavor)
    config.set("mixed_precision.flavor", flavor);

  model.set_class_axis(arguments.class_axis);
  if (arguments.data.path || calibrated_step(config) != nullptr)
    config.add_data(*read_samples(arguments.data, {model}, common, kCalibrationSamples));
  if (arguments.data.processor) {
    for (auto& [name, text] :
         hub::load_processor(*arguments.data.processor, common.progress)->attachments())
      model.attach(name, std::move(text));
  }
  Smashed smashed = smash_model(model, arguments, config,
                                flavor == "runtime" ? Flavor::kRuntime : Flavor::kPortable, common);
  if (fs::path(arguments.output).extension() == ".safetensors")
    smashed.report.warnings.push_back(
        fmt::format("the output keeps the model's code, so despite its name it is a {} file",
                    model.is_script() ? "TorchScript" : ".pt2"));
  if (config.contains(Compile::kName) && config["compile.cuda_graph"].get<bool>())
    smashed.report.warnings.emplace_back(
        "a file does not keep cuda_graph; call Model::use_cuda_graphs after loading it");
  if (flavor == "portable" && !smashed.report.format().empty()) {
    smashed.report.warnings.emplace_back(
        model.is_script() ? "in stock LibTorch or Python a portable file is smaller but slower, as "
                            "each call decodes its weights; torchsmash::load_torchscript runs it "
                            "at full speed, as --flavor runtime does"
                          : "in stock PyTorch the file is smaller but slower, as each call decodes "
                            "its weights; torchsmash::load_program runs it at full speed");
  }
  if (flavor == "portable" &&
      (has_stage(config, Stage::kRange) || has_stage(config, Stage::kThreshold))) {
    smashed.report.warnings.emplace_back(
        "stock LibTorch and Python apply no input thresholds, input ranges or corrected biases; "
        "only torchsmash's runtime does");
  }
  return smashed;
}

/// Returns the calibration text. With `trains`, the whole text is also the training set.
DataModule calibration_text(const SmashArguments& arguments, const hub::LanguageModel& model,
                            bool trains, const Common& common) {
  constexpr int64_t kTokens = 16384;
  DataArguments text = arguments.data;
  if (!text.path) {
    // The model may be in a 16-bit type, in which a CPU samples slowly, so a copy is loaded.
    const int64_t length = TextOptions().context;
    return sample_text(
        text, *open_model(arguments.model, "", common).language_model,
        {.sequences = kTokens / length, .length = length, .progress = common.progress});
  }
  const int64_t tokens = std::exchange(text.max_tokens, std::nullopt).value_or(kTokens);
  const int64_t usual = std::min(TextOptions().context, model.network().context_length());
  text.context = std::min(text.context.value_or(usual), tokens);
  const DataModule all = read_text(text, model, common);
  // Extra windows are read because `smash` holds some out for its quality check.
  const int64_t checked = arguments.data.max_tokens ? 0 : kCheckedTokens;
  DataModule some = all.spread((tokens + checked) / *text.context);
  if (!trains) return some;
  return DataModule::from_splits(all.train().empty() ? all : all.train(), some.for_calibration(),
                                 some);
}

Smashed smash_language_model(const SmashArguments& arguments, SmashConfig config,
                             const Common& common) {
  const hub::LanguageModel model =
      open_language_model(arguments.model, common, {.dtype = std::nullopt, .mapped = true});
  if (arguments.data.path || calibrated_step(config) != nullptr) {
    const std::optional<DataModule> tensors = read_samples(arguments.data, {model, model}, common);
    config.add_data(
        tensors ? *tensors
                : calibration_text(arguments, model, has_phase(config, Phase::kRecover), common));
  }
  return smash_model(model, arguments, config, Flavor::kPortable, common);
}

Smashed smash_speech_model(const SmashArguments& arguments, SmashConfig config,
                           const Common& common) {
  const hub::SpeechModel model =
      open_speech_model(arguments.model, common, {.dtype = std::nullopt, .mapped = true});
  if (arguments.data.path || calibrated_step(config) != nullptr)
    config.add_data(*read_samples(arguments.data, {.model = model, .speech_model = model}, common,
                                  kCalibrationWindows));
  return smash_model(model, arguments, config, Flavor::kPortable, common);
}

Smashed smash_any(const SmashArguments& arguments, const SmashConfig& config,
                  const Common& common) {
  if (std::optional<Model> program = open_program(arguments.model, arguments.method, common))
    return smash_program(*std::move(program), arguments, config, common);
  if (arguments.flavor || !arguments.method.empty())
    fail("--flavor and --method are for a file with a model's code, which '{}' is not",
         arguments.model);
  const bool is_checkpoint =
      hub::is_file(arguments.model) && !is_language_model_file(arguments.model);
  if (is_checkpoint) return smash_file(arguments, config, common);
  return hub::is_speech_model(arguments.model, common.progress)
             ? smash_speech_model(arguments, config, common)
             : smash_language_model(arguments, config, common);
}

/// After a missed budget there is nothing to resume, and the search's trials are large.
Smashed smash_or_drop_trials(const SmashArguments& arguments, const SmashConfig& config,
                             const Common& common) {
  try {
    return smash_any(arguments, config, common);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kBudget) remove_journals(config.resume_folder());
    throw;
  }
}

void export_if_needed(Exporter& exporter, SmashArguments& arguments, Common& common) {
  if (!is_published(arguments.model)) return;
  if (fs::path(arguments.output).extension() != ".pt2") {
    if (!needs_python(arguments.model, common)) return;
    if (!arguments.output.empty())
      fail(
          "'{}' is no language or speech model that runs without Python; the Python package's "
          "torchsmash command compresses it, into an output that ends in .pt2",
          arguments.model);
  }
  exporter.add(arguments.model, arguments.data, kCalibrationSamples, common);
}

fs::path resume_folder_of(const SmashArguments& arguments) {
  fs::path folder = arguments.resume_folder.value_or(arguments.output + ".resume");
  if (normalized(folder.string()) == "none") return {};
  if (is_same_place(folder, arguments.output)) fail("--resume-folder cannot be the output");
  return folder;
}

/// Reports only sizes and layers, because quality must be measured on other data than
/// calibration's.
EvaluationReport size_report(const SmashArguments& arguments, const SmashReport& weights,
                             int64_t original_bytes) {
  const auto sized = [](const std::string& name, int64_t bytes, const char* what) {
    return Evaluation{name,
                      {{.name = "disk_memory",
                        .value = static_cast<double>(bytes) / 1e6,
                        .unit = "MB",
                        .protocol = {{what, bytes}}}}};
  };
  return {
      {{sized(arguments.model, original_bytes, "bytes")},
       {arguments.dry_run ? sized("dry run", weights.bytes(), "tensor_bytes")
                          : sized(arguments.output,
                                  static_cast<int64_t>(fs::file_size(arguments.output)), "bytes"),
        weights}}};
}

}  // namespace

void run_smash(SmashArguments arguments, Common common) {
  const Processes processes = join_processes(common);
  SmashConfig given = config_of(arguments).set_processes(processes);
  Exporter exporter;
  if (processes.rank() > 0) {
    arguments.dry_run = true;
    if (!arguments.data.path && calibrated_step(given) == nullptr) return;
    export_if_needed(exporter, arguments, common);
    smash_any(arguments, given, common);
    return;
  }
  check_reports(arguments.reports, {arguments.model}, inputs_of(arguments, given), common);
  for (const std::string& report : arguments.reports) refuse_to_replace(arguments.output, report);
  if (arguments.save_plan) {
    std::vector<fs::path> taken = inputs_of(arguments, given);
    taken.insert(taken.end(), arguments.reports.begin(), arguments.reports.end());
    taken.emplace_back(arguments.output);
    check_output(*arguments.save_plan, Written::kPlan, arguments.model, taken, common);
  }
  if (!arguments.dry_run) {
    if (arguments.output.empty()) fail("name the output file with -o, or pass --dry-run");
    check_output(arguments.output, Written::kSmashedModel, arguments.model,
                 inputs_of(arguments, given), common);
    given.set_resume_folder(resume_folder_of(arguments));
  }
  export_if_needed(exporter, arguments, common);
  auto [report, original_bytes, config] = smash_or_drop_trials(arguments, given, common);
  const auto saves_only_time = [](const SmashConfig::Step& step) {
    const std::optional<Pass>& pass = find_algorithm(step.algorithm).pass;
    return pass && pass->saves_only_time;
  };
  if (!arguments.dry_run && !std::ranges::all_of(config.steps(), saves_only_time) &&
      std::cmp_greater_equal(fs::file_size(arguments.output), original_bytes)) {
    report.warnings.emplace_back("the output is no smaller than the input");
  }
  if ((arguments.data.context || arguments.data.max_tokens) && !arguments.data.path &&
      calibrated_step(given) == nullptr)
    report.warnings.emplace_back("--context and --max-tokens did nothing, as no data was used");
  warn(report.warnings);
  if (arguments.save_plan) (report.plan ? *report.plan : *config.plan()).save(*arguments.save_plan);
  for (const std::string& path : arguments.reports)
    size_report(arguments, report, original_bytes).save(path);
  json result = {{"model", arguments.model}, {"original_file_bytes", original_bytes}};
  std::string ending = "Dry run: no model was written";
  if (!arguments.dry_run) {
    const auto bytes = static_cast<int64_t>(fs::file_size(arguments.output));
    result.update(
        {{"output", arguments.output}, {"file_bytes", bytes}, {"config", config.to_json()}});
    std::string formats = report.format();
    if (const auto count = std::ranges::count(formats, ',') + 1; count > 4)
      formats = fmt::format("{} formats", count);
    ending = fmt::format("Wrote {}: {} tensors{} in {}, from {}", arguments.output,
                         report.weights.size(), formats.empty() ? "" : " as " + formats,
                         format_bytes(bytes), format_bytes(original_bytes));
  }
  if (common.json) {
    result.update(report.to_json());
    print(result);
  } else {
    report.warnings.clear();
    arguments.verbose ? std::cout << report : std::cout << summary_of(report);
    std::cout << ending << '\n';
  }
}

}  // namespace torchsmash::cli
