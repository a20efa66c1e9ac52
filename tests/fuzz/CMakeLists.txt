set(fuzzers hub model_file program settings state_dict)

if(TORCHSMASH_SANITIZE)
  foreach(name IN LISTS fuzzers)
    add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
    target_link_libraries(${name}_fuzzer PRIVATE GTest::gtest nlohmann_json::nlohmann_json
      $<IF:$<STREQUAL:${name},program>,torchsmash::runtime,torchsmash::hub>)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
    torchsmash_use_libtorch(${name}_fuzzer)
  endforeach()
  return()
endif()

# Without libFuzzer, one program runs each target on its seeds.
add_executable(replay_seeds replay_seeds.cpp)
foreach(name IN LISTS fuzzers)
  target_sources(replay_seeds PRIVATE ${name}_fuzzer.cpp)
  set_source_files_properties(${name}_fuzzer.cpp PROPERTIES
    COMPILE_DEFINITIONS LLVMFuzzerTestOneInput=fuzz_${name})
endforeach()
target_link_libraries(replay_seeds PRIVATE torchsmash::hub GTest::gtest)
torchsmash_use_libtorch(replay_seeds)
add_test(NAME replay_seeds COMMAND replay_seeds ${CMAKE_CURRENT_SOURCE_DIR}/seeds)
