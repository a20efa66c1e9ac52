# Sets TORCHSMASH_HAS_NVCC, with which the CUDA code is compiled, and TORCHSMASH_RUNS_CUDA, if
# LibTorch can use it too.
set(TORCHSMASH_HAS_NVCC OFF)
set(TORCHSMASH_RUNS_CUDA OFF)

if(TORCHSMASH_CUDA)
  # The ordered form of mma.sp came with 12.5.
  find_package(CUDAToolkit 12.5 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(TORCHSMASH_HAS_NVCC ON)
  elseif(NOT TORCHSMASH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TORCHSMASH_CUDA is on, but no CUDA toolkit 12.5 or later was found")
  endif()
endif()

if(TORCHSMASH_HAS_NVCC)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  enable_language(CUDA)
  # Machine code for both, as a driver refuses PTX from a newer toolkit; PTX is for later GPUs.
  # LibTorch's package has put its own choice into the flags.
  string(REGEX REPLACE "-gencode[ =][^ ]+" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  if(TARGET torch_cuda)
    set(TORCHSMASH_RUNS_CUDA ON)
  endif()
endif()
message(STATUS "torchsmash: nvcc ${TORCHSMASH_HAS_NVCC}, packed weights on CUDA ${TORCHSMASH_RUNS_CUDA}")
