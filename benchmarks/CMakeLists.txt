find_package(ggml REQUIRED)

add_executable(matmul_benchmark matmul_benchmark.cpp)
target_link_libraries(matmul_benchmark PRIVATE torchsmash::runtime ggml::ggml)
torchsmash_use_libtorch(matmul_benchmark)

add_executable(model_benchmark model_benchmark.cpp)
target_link_libraries(model_benchmark PRIVATE torchsmash::hub)
torchsmash_use_libtorch(model_benchmark)
