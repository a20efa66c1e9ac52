set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# -fPIC for programs too, so that all targets can share one precompiled header. Without fused
# multiply-add unless the code asks for it, codes and values are the same on every machine.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fPIC;-ffp-contract=off>")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")

# Gives a target that includes LibTorch the precompiled header.
function(torchsmash_use_libtorch target)
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
  if(target STREQUAL "torchsmash_runtime")
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h)
  else()
    target_precompile_headers(${target} REUSE_FROM torchsmash_runtime)
  endif()
endfunction()
