set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# -fPIC for programs too, so that all targets can share one precompiled header. Without fused
# multiply-add unless the code asks for it, codes and values are the same on every machine.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fPIC;-ffp-contract=off>")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")

if(TORCHSMASH_SANITIZE)
  # vptr's check needs LibTorch's type information, which it does not export for every class.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fno-omit-frame-pointer -gline-tables-only)
  add_link_options(${sanitizers})
endif()

# Lets the fuzzers see which way their inputs take through a target's parsers.
function(torchsmash_guide_fuzzers target)
  if(TORCHSMASH_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
  endif()
endfunction()

# Gives a target that includes LibTorch the runtime's precompiled header. With OWN_HEADER it
# compiles one itself, as it must when its flags differ, and may name more headers for it.
function(torchsmash_use_libtorch target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OWN_HEADER" "" "")
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
  torchsmash_guide_fuzzers(${target})
  if(arg_OWN_HEADER)
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h
      ${arg_UNPARSED_ARGUMENTS})
  else()
    target_precompile_headers(${target} REUSE_FROM torchsmash_runtime)
  endif()
endfunction()
