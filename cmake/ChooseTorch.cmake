# Chooses what to build bindings for. Sets `torch_minors`, such as 2.14, and defines the target
# libtorch2.14 for each. TORCH_INCLUDE_DIRS are the first one's. `binding_name` is a binding's file.
include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Python.cmake)

set(TORCHCAIRN_LIBTORCHES "" CACHE STRING
  "The torch/ directories of unpacked wheels, to build a binding for each")

find_package(Python COMPONENTS Interpreter QUIET)
choose_python(torch_python)

function(add_torch_minor version libtorch)
  if(version VERSION_LESS 2.9)
    message(FATAL_ERROR "torchcairn needs torch 2.9 or later, and found ${version}. Run "
      "`pip install --upgrade torch`")
  endif()
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" minor ${version})
  add_library(libtorch${minor} INTERFACE)
  target_link_libraries(libtorch${minor} INTERFACE ${libtorch})
  set(torch_minors ${torch_minors} ${minor} PARENT_SCOPE)
endfunction()

if(TORCHCAIRN_LIBTORCHES)
  foreach(root IN LISTS TORCHCAIRN_LIBTORCHES)
    list(LENGTH torch_minors index)
    torchcairn_import_torch_wheel(torch_wheel${index} ${root})
    add_torch_minor(${Torch_VERSION} torch_wheel${index})
  endforeach()
  set(binding_name libtorchcairn_torch{minor}.so)
  get_target_property(TORCH_INCLUDE_DIRS torch_wheel0 INTERFACE_INCLUDE_DIRECTORIES)
  return()
endif()

# LibTorch is the one that this Python imports. A build without the Python package may name another
# with Torch_DIR or the prefix path.
if(torch_python)
  find_python_package(torch_package ${torch_python} torch)
endif()
if(TORCHCAIRN_PYTHON AND NOT torch_package)
  message(FATAL_ERROR
    "torchcairn is built against the torch that it will run with, and this build sees none. Run\n"
    "  pip install torch\n"
    "first. If it is there, activate its environment, or set TORCHCAIRN_TORCH_PYTHON to that "
    "environment's python.\n")
elseif(TORCHCAIRN_PYTHON AND EXISTS ${torch_package}/share/cmake/Torch)
  set(Torch_DIR ${torch_package}/share/cmake/Torch CACHE PATH "LibTorch's package file" FORCE)
elseif(torch_package)
  # conda keeps LibTorch outside the package.
  execute_process(
    COMMAND ${torch_python} -E -c "import torch; print(torch.utils.cmake_prefix_path)"
    OUTPUT_VARIABLE torch_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
torchcairn_find_libtorch(${torch_prefix})
if(NOT Torch_FOUND)
  message(FATAL_ERROR "torchcairn needs LibTorch. Run `pip install torch`, or pass "
    "-DCMAKE_PREFIX_PATH=<the directory of an unpacked LibTorch>")
endif()
message(STATUS "Building for torch ${Torch_VERSION}: ${Torch_DIR}")
add_torch_minor(${Torch_VERSION} torch)
set(binding_name libtorchcairn.so)
