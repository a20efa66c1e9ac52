torchsmash_test(cuda_kernel_tests
  SOURCES emulator_test.cpp kernels_test.cpp emulated_device.cpp
  LIBRARIES torchsmash_cuda_emulator)
target_compile_definitions(cuda_kernel_tests PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
if(TORCHSMASH_HAS_NVCC)
  target_sources(cuda_kernel_tests PRIVATE gpu_device.cu)
  target_compile_definitions(cuda_kernel_tests PRIVATE TORCHSMASH_HAS_NVCC)
  target_link_libraries(cuda_kernel_tests PRIVATE torchsmash_cuda_kernels)
endif()

torchsmash_test(cuda_module_tests SOURCES module_test.cpp LIBRARIES torchsmash::runtime)
torchsmash_use_libtorch(cuda_module_tests)
if(NOT TORCHSMASH_RUNTIME_ONLY)
  target_sources(cuda_module_tests PRIVATE language_model_test.cpp smash_test.cpp)
  target_link_libraries(cuda_module_tests PRIVATE torchsmash::torchsmash)
endif()
if(TORCHSMASH_HUB)
  target_link_libraries(cuda_module_tests PRIVATE torchsmash::hub)
elseif(NOT TORCHSMASH_RUNTIME_ONLY)
  # The networks need none of the hub's libraries, which a machine with a GPU may lack.
  foreach(name architecture attention causal_lm gpt2 kv_cache layer_steps llama llama_config
      quantized_cache rope settings)
    target_sources(cuda_module_tests PRIVATE ${PROJECT_SOURCE_DIR}/torchsmash/hub/models/${name}.cpp)
  endforeach()
endif()

if(NOT TARGET torch_cuda)
  # The Python tests load it into the program too.
  add_library(simulated_gpu SHARED simulated_gpu.cpp)
  set_target_properties(simulated_gpu PROPERTIES DEFINE_SYMBOL "")
  target_link_libraries(simulated_gpu PUBLIC torchsmash::runtime PRIVATE torchsmash_cuda_emulator)
  torchsmash_use_libtorch(simulated_gpu)
  target_link_libraries(cuda_module_tests PRIVATE simulated_gpu)
  set_source_files_properties(language_model_test.cpp module_test.cpp smash_test.cpp
    PROPERTIES COMPILE_DEFINITIONS SIMULATED_GPU)
endif()

add_executable(cuda_benchmark ${PROJECT_SOURCE_DIR}/benchmarks/cuda_benchmark.cpp)
target_link_libraries(cuda_benchmark PRIVATE torchsmash::runtime)
torchsmash_use_libtorch(cuda_benchmark)

# One target, so that all of it builds in parallel.
add_custom_target(gpu_check DEPENDS cuda_benchmark cuda_kernel_tests cuda_module_tests)
