# The Python package. A build leaves it, ready to import, in the folder python/.
if(NOT torch_version MATCHES "^${Torch_VERSION}")
  message(FATAL_ERROR "${Python_EXECUTABLE} has PyTorch ${torch_version}, but LibTorch is ${Torch_VERSION}")
endif()
# The very headers that PyTorch was built with: its wheel has them, and conda installs them beside it.
find_path(TORCHSMASH_PYBIND11_DIR pybind11/pybind11.h NO_DEFAULT_PATH REQUIRED
  PATHS ${torch_folder}/include ${torch_folder}/../pybind11/include)

set(packages ${PROJECT_BINARY_DIR}/python)
Python_add_library(torchsmash_python MODULE WITH_SOABI)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(torchsmash_python PRIVATE ${sources})
set_target_properties(torchsmash_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${packages}/torchsmash DEFINE_SYMBOL "" UNITY_BUILD ON)
target_include_directories(torchsmash_python SYSTEM PRIVATE ${TORCHSMASH_PYBIND11_DIR})
target_link_libraries(torchsmash_python PRIVATE torchsmash::hub ${torch_folder}/lib/libtorch_python.so)
torchsmash_use_libtorch(torchsmash_python)

file(CONFIGURE OUTPUT ${packages}/torchsmash/torch_version.txt CONTENT ${torch_version})
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} torchsmash/*.py* torchsmash_tools/*.py)
file(MAKE_DIRECTORY ${packages}/torchsmash_tools)
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${packages}/${file} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/torchsmash ${packages}/torchsmash/torchsmash SYMBOLIC)

if(SKBUILD)
  set(binaries torchsmash_python torchsmash_runtime torchsmash_cli)
  set_target_properties(${binaries} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${binaries} DESTINATION torchsmash)
  install(FILES ${packages}/torchsmash/torch_version.txt DESTINATION torchsmash)
endif()
