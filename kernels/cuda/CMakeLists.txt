if(TORCHSMASH_HAS_NVCC)
  add_library(torchsmash_cuda_kernels STATIC kernels.cu)
  target_link_libraries(torchsmash_cuda_kernels PUBLIC torchsmash_kernels CUDA::cudart)
  target_compile_options(torchsmash_cuda_kernels PUBLIC
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xcompiler=-fPIC -lineinfo>)
endif()

if(TORCHSMASH_TESTS)
  add_library(torchsmash_cuda_emulator STATIC
    emulator/block.cpp
    emulator/instructions.cpp
    emulator/kernels.cpp
    emulator/memory.cpp
    emulator/shared_memory.cpp
    emulator/warpgroup.cpp)
  target_link_libraries(torchsmash_cuda_emulator PUBLIC torchsmash_kernels)
endif()
