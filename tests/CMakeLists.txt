find_package(GTest REQUIRED)

# Few programs, each run whole: starting one costs more than most tests do.
function(torchsmash_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

torchsmash_test(kernel_tests SOURCES kernels/depthwise_test.cpp kernels/matmul_test.cpp
  kernels/static_test.cpp kernels/steps_test.cpp kernels/trellis_search_test.cpp
  LIBRARIES torchsmash_kernels)

add_subdirectory(cuda)
if(TORCHSMASH_RUNTIME_ONLY)
  return()
endif()

torchsmash_test(library_tests
  SOURCES
    algorithms/algorithms_test.cpp
    algorithms/calibrated_pruning_test.cpp
    algorithms/low_rank_test.cpp
    algorithms/pruning_test.cpp
    algorithms/quantizers_test.cpp
    algorithms/trellis_test.cpp
    base/text_test.cpp
    calibration/calibration_test.cpp
    calibration/importance_test.cpp
    config/config_test.cpp
    data/data_module_test.cpp
    distributed/processes_test.cpp
    evaluation/agent_test.cpp
    evaluation/efficiency_test.cpp
    graph/convolutions_test.cpp
    graph/optimized_test.cpp
    graph/plans_test.cpp
    graph/precision_test.cpp
    graph/random_graphs_test.cpp
    graph/static_links_test.cpp
    io/model_file_test.cpp
    passes/distill_test.cpp
    passes/search_test.cpp
    passes/self_check_test.cpp
    passes/solver_test.cpp
    passes/structured_test.cpp
    pipeline/resume_test.cpp
    pt2/program_test.cpp
    report/report_test.cpp
    runtime/batcher_test.cpp
    runtime/serialization_test.cpp
    runtime/step_cache_test.cpp
    runtime/telemetry_test.cpp
    smash/checkpoint_test.cpp
    smash/smash_test.cpp
    smash/sparse_quantize_test.cpp
    sparsity/data_norm_sparsifier_test.cpp
    sparsity/data_scheduler_test.cpp
    sparsity/data_sparsifier_test.cpp
    torchscript/torchscript_test.cpp
    weights/cpu_kernels_test.cpp
    weights/input_transform_test.cpp
    weights/layers_test.cpp
    weights/sparse_encoding_test.cpp
    weights/state_test.cpp
    weights/tensor_internals_test.cpp
    weights/virtual_weight_test.cpp
  LIBRARIES torchsmash::torchsmash)
target_compile_definitions(library_tests PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# Optimizing the tests' own code takes far longer than it saves.
target_compile_options(library_tests PRIVATE -O0)
torchsmash_use_libtorch(library_tests OWN_HEADER <gmock/gmock.h>)
torchsmash_use_c10d(library_tests distributed/processes_test.cpp)

if(TORCHSMASH_HUB)
  add_subdirectory(fuzz)
  torchsmash_test(hub_tests
    SOURCES hub/download_test.cpp hub/mock_server.cpp hub/repository_test.cpp hub/tokenizer_test.cpp
    LIBRARIES torchsmash_hub_files fmt::fmt nlohmann_json::nlohmann_json)

  torchsmash_test(extension_tests SOURCES extensions/algorithm_test.cpp extensions/codec_test.cpp
    LIBRARIES torchsmash::hub)
  torchsmash_use_libtorch(extension_tests)

  # The programs through which the Python tests in oracle/ reach the library.
  add_executable(tokenize oracle/tokenize.cpp)
  target_link_libraries(tokenize PRIVATE torchsmash_hub_files nlohmann_json::nlohmann_json)
  foreach(name chat_prompts logits read_data)
    add_executable(${name} oracle/${name}.cpp)
    target_link_libraries(${name} PRIVATE torchsmash::hub)
    torchsmash_use_libtorch(${name})
  endforeach()
  add_executable(sparsify oracle/sparsify.cpp)
  target_link_libraries(sparsify PRIVATE torchsmash::torchsmash)
  torchsmash_use_libtorch(sparsify)
  add_executable(run_script oracle/run_script.cpp)
  target_link_libraries(run_script PRIVATE torchsmash::torchsmash)
  torchsmash_use_libtorch(run_script)
  # It is built with the tests, so that it can use any LibTorch that they do.
  add_executable(program_contender EXCLUDE_FROM_ALL ../benchmarks/program_contender.cpp)
  target_link_libraries(program_contender PRIVATE torchsmash::runtime nlohmann_json::nlohmann_json)
  torchsmash_use_libtorch(program_contender)
  add_library(own_op MODULE oracle/own_op.cpp)
  target_link_libraries(own_op PRIVATE torch)
endif()
