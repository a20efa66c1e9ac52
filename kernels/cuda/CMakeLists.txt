if(TORCHSMASH_HAS_NVCC)
  add_library(torchsmash_cuda_kernels STATIC kernels.cu)
  target_link_libraries(torchsmash_cuda_kernels PUBLIC torchsmash_kernels CUDA::cudart)
  target_compile_options(torchsmash_cuda_kernels PUBLIC
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xcompiler=-fPIC -lineinfo>)
endif()

if(TORCHSMASH_TESTS)
  add_library(torchsmash_cuda_model STATIC
    host_model/block.cpp
    host_model/instructions.cpp
    host_model/kernels.cpp
    host_model/memory.cpp
    host_model/shared_memory.cpp
    host_model/warpgroup.cpp)
  target_link_libraries(torchsmash_cuda_model PUBLIC torchsmash_kernels)
endif()
