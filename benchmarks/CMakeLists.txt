find_package(ggml REQUIRED)

add_executable(matmul_benchmark matmul_benchmark.cpp)
target_link_libraries(matmul_benchmark PRIVATE torchsmash::runtime ggml::ggml)
torchsmash_use_libtorch(matmul_benchmark)

foreach(name checkpoint_benchmark memory_benchmark model_benchmark pruning_benchmark
  script_benchmark solver_benchmark)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE torchsmash::hub)
  torchsmash_use_libtorch(${name})
endforeach()
