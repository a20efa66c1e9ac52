# Each library's HEADERS are its public interface. All other headers are internal.

# Shared, and only this one: a second copy of the dispatch fallback would abort the process.
add_library(torchsmash_runtime SHARED
  io/csv.cpp
  io/files.cpp
  io/model_file.cpp
  io/options.cpp
  io/safetensors.cpp
  io/state_dict.cpp
  io/text.cpp
  io/torch_archive.cpp
  io/weight_entry.cpp
  runtime/batcher.cpp
  runtime/cuda_graphs.cpp
  runtime/export_guard.cpp
  runtime/merged_call.cpp
  runtime/module_file.cpp
  runtime/module_tensors.cpp
  runtime/resizing.cpp
  runtime/serialization.cpp
  runtime/step_cache.cpp
  runtime/telemetry.cpp
  runtime/torchscript.cpp
  script/constants.cpp
  script/decoder_source.cpp
  script/decoders.cpp
  script/graph_uses.cpp
  script/graphs.cpp
  script/depthwise.cpp
  script/parametrizations.cpp
  script/slots.cpp
  script/stacks.cpp
  script/weight_op.cpp
  weights/bitmask.cpp
  weights/compressed_weight.cpp
  weights/cpu_convolution.cpp
  weights/cpu_product.cpp
  weights/cuda_backend.cpp
  weights/cuda_weight.cpp
  weights/dispatch.cpp
  weights/dispatch_attention.cpp
  weights/dispatch_layers.cpp
  weights/dispatch_recurrent.cpp
  weights/dispatch_views.cpp
  weights/factors.cpp
  weights/fused_bags.cpp
  weights/fused_ops.cpp
  weights/input_transform.cpp
  weights/matrix.cpp
  weights/output_memory.cpp
  weights/packed_weight.cpp
  weights/patches.cpp
  weights/repacking.cpp
  weights/rounding.cpp
  weights/shared_input.cpp
  weights/sparse_encoding.cpp
  weights/stored_rows.cpp
  weights/tensor_internals.cpp
  weights/virtual_weight.cpp
  weights/weight_memory.cpp)
add_library(torchsmash::runtime ALIAS torchsmash_runtime)
set_target_properties(torchsmash_runtime PROPERTIES EXPORT_NAME runtime)
target_sources(torchsmash_runtime PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  attachments.h
  error.h
  runtime.h
  runtime/batcher.h
  runtime/serialization.h
  runtime/step_cache.h
  runtime/telemetry.h
  runtime/torchscript.h
  weights/compressed_weight.h
  weights/virtual_weight.h)
target_include_directories(torchsmash_runtime SYSTEM PRIVATE ${UTFCPP_INCLUDE_DIR})
target_compile_features(torchsmash_runtime PUBLIC cxx_std_20)
target_link_libraries(torchsmash_runtime PUBLIC torch PRIVATE torchsmash_kernels ${CMAKE_DL_LIBS})
# The linker would drop the library from a program that needs only what it registers.
target_link_options(torchsmash_runtime INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)
# The export macro is unused, and would set this target's precompiled header apart.
set_target_properties(torchsmash_runtime PROPERTIES DEFINE_SYMBOL "")
torchsmash_use_libtorch(torchsmash_runtime OWN_HEADER)

if(TORCHSMASH_HAS_NVCC)
  # It compiles against any LibTorch, but links only with one that has CUDA.
  add_library(torchsmash_cuda_libtorch OBJECT weights/cuda_libtorch.cpp)
  target_link_libraries(torchsmash_cuda_libtorch PRIVATE torch fmt::fmt torchsmash_cuda_kernels)
  if(TORCHSMASH_RUNS_CUDA)
    target_link_libraries(torchsmash_runtime PRIVATE torchsmash_cuda_libtorch torchsmash_cuda_kernels)
  else()
    target_compile_definitions(torchsmash_cuda_libtorch PRIVATE C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  endif()
endif()

if(TORCHSMASH_RUNTIME_ONLY)
  return()
endif()

add_library(torchsmash STATIC
  algorithms/activation_sparsity.cpp
  algorithms/awq.cpp
  algorithms/batcher.cpp
  algorithms/channels_last.cpp
  algorithms/code_writer.cpp
  algorithms/compile.cpp
  algorithms/distill.cpp
  algorithms/error_feedback.cpp
  algorithms/gptq.cpp
  algorithms/hadamard.cpp
  algorithms/half.cpp
  algorithms/hqq.cpp
  algorithms/inverse_hessian.cpp
  algorithms/low_rank.cpp
  algorithms/magnitude.cpp
  algorithms/mixed_precision.cpp
  algorithms/random.cpp
  algorithms/rounding_options.cpp
  algorithms/rtn.cpp
  algorithms/scored_pruning.cpp
  algorithms/smoothquant.cpp
  algorithms/sparsegpt.cpp
  algorithms/static_activations.cpp
  algorithms/step_cache.cpp
  algorithms/structured.cpp
  algorithms/wanda.cpp
  algorithms/weight_work.cpp
  calibration/calibrate.cpp
  calibration/call_cleaning.cpp
  calibration/collect.cpp
  calibration/input_observer.cpp
  calibration/layer_inputs.cpp
  calibration/lockstep.cpp
  calibration/pausable_call.cpp
  calibration/statistics_file.cpp
  calibration/threshold_search.cpp
  data/collate.cpp
  data/data_module.cpp
  data/hold_out.cpp
  data/tensor_file.cpp
  data/text_file.cpp
  distributed/peers.cpp
  distributed/processes.cpp
  evaluation/agent.cpp
  evaluation/bench.cpp
  evaluation/energy_meter.cpp
  evaluation/evaluation.cpp
  evaluation/mac_counter.cpp
  evaluation/metric.cpp
  evaluation/metric_table.cpp
  evaluation/metrics/classes.cpp
  evaluation/metrics/comparison.cpp
  evaluation/metrics/divergence.cpp
  evaluation/metrics/energy.cpp
  evaluation/metrics/images.cpp
  evaluation/metrics/memory.cpp
  evaluation/metrics/networks.cpp
  evaluation/metrics/signal.cpp
  evaluation/metrics/size.cpp
  evaluation/metrics/speed.cpp
  evaluation/op_watcher.cpp
  evaluation/output_cache.cpp
  evaluation/output_pass.cpp
  evaluation/resident_memory.cpp
  evaluation/result_text.cpp
  evaluation/running_mean.cpp
  evaluation/scene.cpp
  evaluation/task.cpp
  evaluation/timing.cpp
  mixed_precision/call_trace.cpp
  mixed_precision/judge.cpp
  mixed_precision/kernel_times.cpp
  mixed_precision/plan.cpp
  mixed_precision/problem.cpp
  mixed_precision/request.cpp
  mixed_precision/solver.cpp
  model/draft.cpp
  model/fingerprint.cpp
  model/fixed_numbers.cpp
  model/gradients.cpp
  model/inference.cpp
  model/layers.cpp
  model/logits.cpp
  model/model.cpp
  model/padding.cpp
  model/private_randomness.cpp
  model/replacements.cpp
  model/script_layers.cpp
  model/script_model.cpp
  model/selection.cpp
  model/widened.cpp
  recovery/distill.cpp
  recovery/trainee.cpp
  report/evaluation_report.cpp
  report/html.cpp
  report/plots.cpp
  smash/algorithm_table.cpp
  smash/assignment.cpp
  smash/candidates.cpp
  smash/checkpoint.cpp
  smash/compressor.cpp
  smash/config.cpp
  smash/costs.cpp
  smash/export_float.cpp
  smash/file_weights.cpp
  smash/fitter.cpp
  smash/gatekeeper.cpp
  smash/journal.cpp
  smash/plan.cpp
  smash/planned_jobs.cpp
  smash/pruna_names.cpp
  smash/recipe.cpp
  smash/output_check.cpp
  smash/repair.cpp
  smash/report_text.cpp
  smash/safeguards.cpp
  smash/report.cpp
  smash/search.cpp
  smash/smash.cpp
  smash/sparse_quantize.cpp
  smash/stage.cpp
  smash/staged.cpp
  smash/survey.cpp
  smash/weight_pipeline.cpp
  smash/weight_spool.cpp
  smash/whole_model.cpp
  sparsity/blocks.cpp
  sparsity/cutoff.cpp
  sparsity/data_norm_sparsifier.cpp
  sparsity/data_scheduler.cpp
  sparsity/data_sparsifier.cpp
  sparsity/sparsifier_state.cpp
  structured/channel_book.cpp
  structured/channel_rules.cpp
  structured/coupling.cpp
  structured/importance.cpp
  structured/repair.cpp
  structured/slim.cpp)
add_library(torchsmash::torchsmash ALIAS torchsmash)
target_sources(torchsmash PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  algorithms/options.h
  calibration/statistics.h
  data/batch.h
  data/data_module.h
  data/processor.h
  data/tokenizer.h
  distributed/processes.h
  evaluation/agent.h
  evaluation/metric.h
  mixed_precision/plan.h
  model/autoregressive.h
  model/model.h
  model/role.h
  model/target_modules.h
  progress.h
  report/evaluation_report.h
  smash/checkpoint.h
  smash/config.h
  smash/report.h
  smash/smash.h
  smash/sparse_quantize.h
  sparsity/data_norm_sparsifier.h
  sparsity/data_scheduler.h
  sparsity/data_sparsifier.h
  sparsity/sparsifier_state.h
  torchsmash.h)
target_link_libraries(torchsmash PUBLIC torchsmash::runtime nlohmann_json::nlohmann_json
  PRIVATE highs::highs ${CMAKE_DL_LIBS})
torchsmash_use_libtorch(torchsmash)
torchsmash_use_c10d(torchsmash distributed/processes.cpp)
# Without NDEBUG, RecordFunction::inputs checks a flag that a release of LibTorch never sets.
set_source_files_properties(evaluation/op_watcher.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS NDEBUG)

if(NOT TORCHSMASH_HUB)
  return()
endif()

# Downloads and tokenizers include nothing of LibTorch, and build faster without its header.
add_library(torchsmash_hub_files STATIC
  hub/added_tokens.cpp
  hub/bpe.cpp
  hub/data/archives.cpp
  hub/download_cache.cpp
  hub/environment.cpp
  hub/http.cpp
  hub/model_id.cpp
  hub/pattern.cpp
  hub/pre_tokenizer.cpp
  hub/remote_repository.cpp
  hub/repository.cpp
  hub/settings.cpp
  hub/tokenizer.cpp
  hub/tokenizer_file.cpp
  hub/unicode.cpp)
target_link_libraries(torchsmash_hub_files
  PUBLIC torchsmash::runtime
  PRIVATE fmt::fmt nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto torchsmash_pcre2-8 torchsmash_utf8proc
    LibArchive::LibArchive)
torchsmash_guide_fuzzers(torchsmash_hub_files)

add_library(torchsmash_hub STATIC
  hub/architecture.cpp
  hub/attention.cpp
  hub/causal_lm.cpp
  hub/checkpoint.cpp
  hub/data/dataset_downloads.cpp
  hub/data/datasets.cpp
  hub/data/image_processor.cpp
  hub/data/labels.cpp
  hub/data/load_data.cpp
  hub/data/media_files.cpp
  hub/data/media_folder.cpp
  hub/data/processors.cpp
  hub/data/whisper_processor.cpp
  hub/export/compressed_tensors.cpp
  hub/export/export.cpp
  hub/export/ggml_blocks.cpp
  hub/export/gguf.cpp
  hub/export/gguf_file.cpp
  hub/export/gguf_tokenizer.cpp
  hub/export/saved_model.cpp
  hub/generate.cpp
  hub/gpt2.cpp
  hub/layer_steps.cpp
  hub/language_model.cpp
  hub/llama.cpp)
add_library(torchsmash::hub ALIAS torchsmash_hub)
set_target_properties(torchsmash_hub PROPERTIES EXPORT_NAME hub)
target_sources(torchsmash_hub PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  hub.h
  hub/causal_lm.h
  hub/data.h
  hub/export.h
  hub/generate.h
  hub/language_model.h
  hub/tokenizer.h)
target_link_libraries(torchsmash_hub PUBLIC torchsmash::torchsmash
  PRIVATE torchsmash_hub_files PNG::PNG torchsmash_sndfile torchsmash_turbojpeg)
torchsmash_use_libtorch(torchsmash_hub)

add_executable(torchsmash_cli
  cli/collect_command.cpp
  cli/commands.cpp
  cli/earlier_output.cpp
  cli/eval_command.cpp
  cli/export_command.cpp
  cli/fresh_memory.cpp
  cli/inputs.cpp
  cli/main.cpp
  cli/progress_bar.cpp
  cli/script_outputs.cpp
  cli/smash_command.cpp)
set_target_properties(torchsmash_cli PROPERTIES OUTPUT_NAME torchsmash)
set_source_files_properties(cli/main.cpp cli/progress_bar.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS TORCHSMASH_VERSION="${PROJECT_VERSION}")
target_link_libraries(torchsmash_cli PRIVATE torchsmash::hub CLI11::CLI11 indicators::indicators
  ${CMAKE_DL_LIBS})
torchsmash_use_libtorch(torchsmash_cli)
