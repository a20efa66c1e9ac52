#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstring>
#include <iostream>

#include <unistd.h>
#include <csignal>
#include "torchsmash/base/fail.h"
#include "torchsmash/base/telemetry.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/commands.h"
#include "torchsmash/cli/progress_bar.h"

namespace torchsmash::cli {
namespace {

constexpr int kBudgetMissed = 1;
constexpr int kBadInput = 2;
constexpr int kSystemFailure = 3;
constexpr std::array kRunningCommands = {"smash", "eval", "collect", "generate", "transcribe"};
constexpr std::array kDecodingCommands = {"eval", "generate", "transcribe", kMemoryCommand};
constexpr std::array kWritingCommands = {"smash", "eval", "collect", "export"};
constexpr const char* kModelHelp = "A Hugging Face id or folder, or a file written by smash";
constexpr const char* kRunnableHelp =
    "A Hugging Face id or folder, a .pt2 or TorchScript file, or a file written by smash";
constexpr const char* kAnyModelHelp =
    "A Hugging Face id or folder, a .pt2 or TorchScript file, or a checkpoint";

/// Makes an option take one value each time that it is given, so that it swallows no MODEL.
CLI::Option* repeatable(CLI::Option* option) { return option->allow_extra_args(false); }

/// An empty value, as from an unset variable, would read as no option at all.
std::string not_empty(const std::string& value) { return value.empty() ? "it is empty" : ""; }

CLI::Range at_least(int64_t least) { return {least, int64_t{1} << 40U, ""}; }

/// `context` is the name of the option for a window's length.
void add_data(CLI::App& command, DataArguments& data, const std::string& context,
              const std::string& max_tokens_help) {
  command.add_option("--data", data.path,
                     "Text, a safetensors file, a folder of images or sound, or a dataset's name; "
                     "by default sampled text");
  command.add_option(
      "--processor", data.processor,
      "For images or sound: a preprocessor_config.json, timm's config, or a model's id");
  command.add_option("--max-samples", data.max_samples, "Use at most this many, evenly spaced")
      ->check(at_least(1));
  command.add_option("--ignore-label", data.ignored_label, "A label that is not scored, like -100");
  command.add_option(
      "--batch-size", data.batch_size,
      "Samples in a call, for all but text; by default 1, or the least that a .pt2 takes");
  command.add_option(context, data.context, "Tokens in a window; by default 512")
      ->check(at_least(2));
  command.add_option("--max-tokens", data.max_tokens, max_tokens_help)->check(at_least(2));
}

void add_targets(CLI::App& command, TargetModules& targets) {
  repeatable(command.add_option("--include", targets.include, "Take only what this glob matches"));
  repeatable(command.add_option("--exclude", targets.exclude, "Leave out what this glob matches"));
}

void add_class_axis(CLI::App& command, std::optional<int64_t>& axis) {
  command.add_option("--class-axis", axis, "The output is logits, with their classes on this axis");
}

void add_reports(CLI::App& command, std::vector<std::string>& reports) {
  repeatable(command.add_option("--report", reports, "Also write a .html, .json or .csv file"));
}

void add_smash(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<SmashArguments>();
  CLI::App* command = app.add_subcommand("smash", "Compress a model into one file");
  command->add_option("MODEL", a->model, kAnyModelHelp)->required();
  command->add_option("-o,--output", a->output,
                      "The file to write: of the input's kind, or for an id safetensors or a .pt2");
  repeatable(command->add_option(
      "-a,--algorithm", a->algorithms,
      "NAME[:key=value,...]; by default rtn:bits=8, or with --data a calibrated recipe"));
  command->add_option("--config", a->config, "A JSON config, to which -a adds");
  add_data(*command, a->data, "--context",
           "Tokens to calibrate on, from all over the text; by default 16384");
  command
      ->add_option("--max-size", a->max_size,
                   "Such as 80MB: finds the best model whose file is no larger")
      ->check(not_empty);
  command
      ->add_option("--max-drop", a->max_drop,
                   "Such as accuracy=1%: finds the smallest model that loses no more")
      ->check(not_empty);
  command
      ->add_option("--for", a->export_target,
                   "gguf or vllm: the search chooses only what that export can hold")
      ->check(not_empty);
  command->add_option("--save-plan", a->save_plan,
                      "Write the search's plan as JSON, for mixed_precision:plan=FILE");
  command
      ->add_option(
          "--resume-folder", a->resume_folder,
          "Keeps calibrated weights until the output is saved: by default OUT.resume, or none")
      ->check(not_empty);
  command->add_option("--flavor", a->flavor, "For TorchScript: portable, the default, or runtime");
  command->add_option("--method", a->method, "The program or method that takes the data");
  add_class_axis(*command, a->class_axis);
  add_targets(*command, a->targets);
  add_reports(*command, a->reports);
  command->add_flag("--dry-run", a->dry_run, "Report, but write no model");
  command->add_flag("--strict", a->strict, "Fail on any skip, guess or substitute");
  command->add_flag("-v,--verbose", a->verbose, "List every tensor");
  command->callback([a, &common] { run_smash(*a, common); });
}

void add_eval(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<EvalArguments>();
  CLI::App* command = app.add_subcommand("eval", "Measure models, and compare them with the first");
  command->add_option("MODEL", a->models, kRunnableHelp)->required();
  add_data(*command, a->data, "--context", "Score only this many tokens");
  command->add_option("--method", a->method,
                      "The program of a .pt2, or the TorchScript method, to call");
  command->add_option("--select-output", a->output, "The key or index of the output to score");
  add_class_axis(*command, a->class_axis);
  repeatable(
      command->add_option("--metrics", a->metrics,
                          "NAME[:key=value,...] with commas between; by default the usual ones"))
      ->delimiter(',');
  add_reports(*command, a->reports);
  command->add_flag("--profile", a->profile, "Also time each op, on the first batch");
  command->callback([a, &common] { run_eval(*a, common); });
}

void add_collect(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<CollectArguments>();
  CLI::App* command = app.add_subcommand("collect", "Write a statistic of each layer's inputs");
  command->add_option("MODEL", a->model, kRunnableHelp)->required();
  command->add_option("--stat", a->statistic, "max, threshold or sparsity")->capture_default_str();
  add_data(*command, a->data, "--length,--context",
           "Tokens from the start of the text; by default one window");
  command->add_option("--target-sparsity", a->target_sparsity,
                      "The share of inputs below a threshold; by default 0.5");
  command->add_flag("--per-channel", a->per_channel, "A value for each input channel");
  add_targets(*command, a->targets);
  command->add_option("--method", a->method,
                      "The program of a .pt2, or the TorchScript method, to call");
  command->add_option("-o,--output", a->output,
                      "By default max_values.json, thresholds.json or sparsity.json");
  command->callback([a, &common] { run_collect(*a, common); });
}

void add_inspect(CLI::App& app, const Common& common) {
  const auto model = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("inspect", "List a model's weights, formats and sizes");
  command->add_option("MODEL", *model, kAnyModelHelp)->required();
  command->callback([model, &common] { run_inspect(*model, common); });
}

void add_export(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<ExportArguments>();
  CLI::App* command = app.add_subcommand("export", "Write a compressed model for other programs");
  command->add_option("MODEL", a->model, "A file written by smash")->required();
  command->add_option("-o,--output", a->output, "The file or folder to write")->required();
  command->add_option("--to", a->to, "float, or for a language model gguf or compressed-tensors")
      ->required();
  command->callback([a, &common] { run_export(*a, common); });
}

void add_generate(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<GenerateArguments>();
  CLI::App* command = app.add_subcommand("generate", "Continue a text, or chat");
  command->add_option("MODEL", a->model, kModelHelp)->required();
  command->add_option("--prompt", a->prompt, "The text to continue, or with --chat to answer");
  CLI::Option* chat = command->add_flag(
      "--chat", a->chat,
      "Use the model's chat template and sampling settings; interactive without --prompt");
  command->add_option("--system", a->system, "The chat's system message")->needs(chat);
  command
      ->add_option("--chat-template", a->chat_template,
                   "A format such as chatml, if the model's own is unknown")
      ->needs(chat)
      ->check(not_empty);
  command->add_option("--max-tokens", a->max_tokens,
                      "The most tokens to add; by default 64, or 2048 in a chat");
  command->add_option("--temperature", a->temperature,
                      "0, the default outside a chat, is greedy decoding");
  command->add_option("--top-k", a->top_k, "Sample from so many of the likeliest tokens; 0 is all");
  command->add_option("--top-p", a->top_p,
                      "Sample from the likeliest tokens with this total probability");
  command->add_option("--repetition-penalty", a->repetition_penalty,
                      "Above 1, earlier tokens become less likely");
  command->add_option("--seed", a->seed, "For temperatures above 0")->capture_default_str();
  command->callback([a, &common] { run_generate(*a, common); });
}

void add_transcribe(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<TranscribeArguments>();
  CLI::App* command =
      app.add_subcommand("transcribe", "Print the speech in sound files, with Whisper");
  command->add_option("MODEL", a->model, kModelHelp)->required();
  command->add_option("FILE", a->files, "Sound of any length and rate, such as WAV or FLAC")
      ->required();
  command->add_option("--language", a->language, "A code such as de; by default it is detected")
      ->check(not_empty);
  command->add_option("--beam", a->beams, "The beams of the search; 1 is greedy decoding")
      ->capture_default_str();
  command->add_flag("--timestamps", a->timestamps, "Print each segment with its start and its end");
  command->callback([a, &common] { run_transcribe(*a, common); });
}

void add_peak_memory(CLI::App& app, const Common& common) {
  const auto a = std::make_shared<std::array<std::string, 3>>();
  CLI::App* command = app.add_subcommand(kMemoryCommand)->group("");
  command->add_option("MODEL", (*a)[0])->required();
  command->add_option("INPUTS", (*a)[1])->required();
  command->add_option("METHOD", (*a)[2]);
  command->callback([a, &common] { run_peak_memory((*a)[0], (*a)[1], (*a)[2], common); });
}

int run(int argc, char** argv) {
  CLI::App app("Makes models smaller and faster, and measures what that costs.", "torchsmash");
  app.set_version_flag("--version", "torchsmash " TORCHSMASH_VERSION);
  app.require_subcommand(1);
  Common common;
  if (const char* rank = std::getenv("LOCAL_RANK"))
    std::from_chars(rank, rank + std::strlen(rank), common.local_rank);
  if (common.local_rank == 0) common.progress = make_progress_bar();
  add_smash(app, common);
  add_eval(app, common);
  add_collect(app, common);
  add_inspect(app, common);
  add_export(app, common);
  add_generate(app, common);
  add_transcribe(app, common);
  add_peak_memory(app, common);
  app.add_subcommand("algorithms", "List the algorithms and metrics, with their options")
      ->callback([&common] { run_algorithms(common); });
  std::vector<std::string> names;
  for (CLI::App* command : app.get_subcommands({})) {
    if (!command->get_group().empty()) names.push_back(command->get_name());
    command->add_flag("--json", common.json, "Print the result as JSON");
    if (std::ranges::count(kRunningCommands, command->get_name()) > 0)
      command->add_option("--device", common.device, "cpu, cuda or cuda:N")->capture_default_str();
    if (std::ranges::count(kDecodingCommands, command->get_name()) > 0) {
      command->add_option("--dtype", common.dtype,
                          "f32, f16 or bf16, for a language or speech model to compute in");
      command->add_option("--kv-bits", common.kv_bits,
                          "8 or 4 quantizes the KV cache, and 32 does not");
    }
    if (std::ranges::count(kWritingCommands, command->get_name()) > 0)
      command->add_flag("--force", common.force, "Replace a file that this command did not write");
    command
        ->add_option_function<int>("--threads", set_threads, "CPU threads; by default one a core")
        ->check(CLI::Range(1, 1024, ""));
    repeatable(command->add_option_function<std::vector<std::string>>(
        "--load-library",
        [&](const std::vector<std::string>& paths) {
          std::ranges::for_each(common.libraries = paths, load_library);
        },
        "A shared library with a model's own ops"));
    command->add_option_function<std::string>(
        "--telemetry", start_telemetry,
        "Count smash, load, save and call in this Prometheus text file");
  }
  if (argc == 1) {
    std::cerr << app.help();
    return kBadInput;
  }
  if (argv[1][0] != '-' && std::ranges::count(names, argv[1]) == 0 &&
      std::string_view(argv[1]) != kMemoryCommand)
    fail_unknown("command", argv[1], names);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  stop_telemetry();
  if (!std::cout.flush()) fail_system("cannot write to standard output");
  return 0;
}

/// Handles SIGBUS, which a read past the end of a truncated mapped file raises. Only
/// async-signal-safe functions may be called here.
void report_lost_mapping(int /*signal*/) {
  constexpr std::string_view kMessage =
      "\nerror: a model file was shortened or became unreadable while it was in use\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(kSystemFailure);
}

int report(const std::exception& error, int code) {
  interrupt_progress_bar();
  std::cerr << "error: " << first_line(error) << '\n';
  return code;
}

}  // namespace
}  // namespace torchsmash::cli

int main(int argc, char** argv) {
  using namespace torchsmash::cli;
  static_cast<void>(std::signal(SIGBUS, report_lost_mapping));
  try {
    return run(argc, argv);
  } catch (const torchsmash::Error& error) {
    if (error.kind() == torchsmash::Error::Kind::kBudget) return report(error, kBudgetMissed);
    return report(error,
                  error.kind() == torchsmash::Error::Kind::kBadInput ? kBadInput : kSystemFailure);
  } catch (const CLI::ParseError& error) {
    return report(error, kBadInput);
  } catch (const std::exception& error) {
    return report(error, kSystemFailure);
  }
}
