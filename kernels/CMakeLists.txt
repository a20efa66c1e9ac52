add_library(torchsmash_kernels STATIC cpu/kernel_set.cpp cpu/panels.cpp cpu/vnni.cpp
  cuda/choices.cpp)
target_include_directories(torchsmash_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(torchsmash_kernels PRIVATE hwy::hwy)
# Unoptimized, the kernels are a hundred times slower than LibTorch's own.
target_compile_options(torchsmash_kernels PRIVATE -O3)
if(NOT TORCHSMASH_CPU_DISPATCH)
  target_compile_definitions(torchsmash_kernels PRIVATE HWY_COMPILE_ONLY_STATIC)
endif()

add_subdirectory(cuda)
