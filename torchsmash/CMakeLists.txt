# Each library's HEADERS are its public interface. All other headers are internal.

# Adds the sources of each folder, which compile as one unit, as most of a file's time goes to
# LibTorch's, fmt's and JSON's templates. So the private names in a folder must all differ.
function(torchsmash_add_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "/cuda_libtorch.cpp$")
    string(REPLACE / _ group ${folder})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
    target_sources(${target} PRIVATE ${sources})
  endforeach()
endfunction()

# Shared, and only this one: a second copy of the dispatch fallback would abort the process.
add_library(torchsmash_runtime SHARED)
torchsmash_add_folders(torchsmash_runtime
  base device weights/format weights/packed weights/dispatch io graph torchscript pt2 runtime)
add_library(torchsmash::runtime ALIAS torchsmash_runtime)
set_target_properties(torchsmash_runtime PROPERTIES EXPORT_NAME runtime)
target_sources(torchsmash_runtime PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  base/attachments.h
  base/error.h
  base/telemetry.h
  pt2/program.h
  runtime.h
  runtime/batcher.h
  runtime/serialization.h
  runtime/step_cache.h
  torchscript/flavor.h
  torchscript/torchscript.h
  weights/dispatch/virtual_weight.h
  weights/format/compressed_weight.h)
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
  add_library(torchsmash_cuda_libtorch OBJECT device/cuda_libtorch.cpp)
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

add_library(torchsmash STATIC)
torchsmash_add_folders(torchsmash
  distributed data model analysis evaluation sparsity calibration algorithms config pipeline passes
  smash report)
add_library(torchsmash::torchsmash ALIAS torchsmash)
target_sources(torchsmash PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  algorithms/common/algorithm.h
  algorithms/common/option_list.h
  algorithms/common/options.h
  algorithms/common/weight_rows.h
  algorithms/common/weight_work.h
  base/options.h
  base/progress.h
  base/target_modules.h
  calibration/layer_inputs.h
  calibration/statistics.h
  config/config.h
  config/plan.h
  config/report.h
  data/batch.h
  data/data_module.h
  data/processor.h
  data/tokenizer.h
  distributed/collectives.h
  distributed/processes.h
  evaluation/agent.h
  evaluation/metric.h
  graph/role.h
  model/autoregressive.h
  model/model.h
  model/transcriber.h
  report/evaluation_report.h
  smash/checkpoint.h
  smash/inspect.h
  smash/smash.h
  smash/sparse_quantize.h
  sparsity/data_norm_sparsifier.h
  sparsity/data_scheduler.h
  sparsity/data_sparsifier.h
  sparsity/sparsifier_state.h
  torchsmash.h
  weights/format/codes.h
  weights/format/input_transform.h
  weights/format/quantize.h
  weights/packed/patches.h)
target_link_libraries(torchsmash PUBLIC torchsmash::runtime nlohmann_json::nlohmann_json
  PRIVATE highs::highs ${CMAKE_DL_LIBS})
torchsmash_use_libtorch(torchsmash)
torchsmash_use_c10d(torchsmash distributed/processes.cpp)
# Without NDEBUG, RecordFunction::inputs checks a flag that a release of LibTorch never sets.
set_source_files_properties(analysis/op_watcher.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS NDEBUG)

if(NOT TORCHSMASH_HUB)
  return()
endif()

# Downloads and tokenizers include nothing of LibTorch, and build faster without its header.
add_library(torchsmash_hub_files STATIC)
torchsmash_add_folders(torchsmash_hub_files
  hub/tokenizer hub/download)
target_link_libraries(torchsmash_hub_files
  PUBLIC torchsmash::runtime
  PRIVATE fmt::fmt nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto torchsmash_pcre2-8 torchsmash_utf8proc
    LibArchive::LibArchive)
torchsmash_guide_fuzzers(torchsmash_hub_files)

add_library(torchsmash_hub STATIC)
torchsmash_add_folders(torchsmash_hub
  hub/models hub/data hub/speech hub/export)
add_library(torchsmash::hub ALIAS torchsmash_hub)
set_target_properties(torchsmash_hub PROPERTIES EXPORT_NAME hub)
target_sources(torchsmash_hub PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  hub.h
  hub/data/data.h
  hub/export/export.h
  hub/models/causal_lm.h
  hub/models/chat.h
  hub/models/generate.h
  hub/models/kv_cache.h
  hub/models/language_model.h
  hub/models/load_options.h
  hub/speech/speech_model.h
  hub/tokenizer/tokenizer.h)
target_link_libraries(torchsmash_hub PUBLIC torchsmash::torchsmash
  PRIVATE torchsmash_hub_files PNG::PNG torchsmash_sndfile torchsmash_turbojpeg)
torchsmash_use_libtorch(torchsmash_hub)

add_executable(torchsmash_cli)
torchsmash_add_folders(torchsmash_cli
  cli)
set_target_properties(torchsmash_cli PROPERTIES OUTPUT_NAME torchsmash)
set_source_files_properties(cli/main.cpp cli/progress_bar.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS TORCHSMASH_VERSION="${PROJECT_VERSION}")
target_link_libraries(torchsmash_cli PRIVATE torchsmash::hub CLI11::CLI11 indicators::indicators
  ${CMAKE_DL_LIBS})
torchsmash_use_libtorch(torchsmash_cli)
