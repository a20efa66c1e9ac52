# Finds Python and its PyTorch, and sets `torch_folder` and `torch_version`.
if(NOT TORCHSMASH_HUB)
  message(FATAL_ERROR "TORCHSMASH_PYTHON needs TORCHSMASH_HUB")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0], torch.__version__.split('+')[0], sep=';', end='')"
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} OUTPUT_VARIABLE python_torch COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT python_torch torch_folder torch_version)

# A wheel links only the CPU's libraries, so that it loads under every build of that version.
# PyTorch's own CMake package would ask for a CUDA toolkit.
if(SKBUILD)
  set(Torch_VERSION ${torch_version})
  add_library(torch INTERFACE IMPORTED)
  target_link_libraries(torch INTERFACE ${torch_folder}/lib/libtorch_cpu.so ${torch_folder}/lib/libc10.so)
  target_include_directories(torch INTERFACE ${torch_folder}/include ${torch_folder}/include/torch/csrc/api/include)
endif()
