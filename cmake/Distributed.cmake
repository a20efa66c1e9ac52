# Lets `source`, of `target`, construct c10d's process groups.
function(torchsmash_use_c10d target source)
  set(stand_ins ${PROJECT_BINARY_DIR}/stand_ins)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header}.h
      CONTENT "#include \"torchsmash/distributed/gloo_names.h\"\n")
  endforeach()
  set_property(SOURCE ${source} APPEND PROPERTY INCLUDE_DIRECTORIES ${stand_ins})
  # PyTorch's CMake package defines these, but a wheel is built without that.
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS USE_DISTRIBUTED USE_C10D_GLOO)

  if(NOT TORCHSMASH_RUNS_CUDA)
    return()
  endif()
  # The layout of LibTorch's classes depends on NCCL's version, so only its own header will do.
  find_path(TORCHSMASH_NCCL_INCLUDE_DIR nccl.h NO_DEFAULT_PATH
    PATHS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include ${TORCH_INSTALL_PREFIX}/include)
  if(TORCHSMASH_NCCL_INCLUDE_DIR)
    target_include_directories(${target} SYSTEM PRIVATE ${TORCHSMASH_NCCL_INCLUDE_DIR})
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS TORCHSMASH_HAS_NCCL)
  else()
    message(STATUS "torchsmash: LibTorch has no nccl.h, so processes on GPUs will use Gloo")
  endif()
endfunction()
