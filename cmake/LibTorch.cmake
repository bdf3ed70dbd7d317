# torchcairn_find_libtorch([hint...]) is find_package(Torch), except that it also takes the GPU
# builds that pip installs. Their package file insists on a CUDA or ROCm toolkit, which nothing here
# needs. Defines the target `torch`, TORCH_INCLUDE_DIRS, Torch_DIR, Torch_VERSION and Torch_FOUND.
macro(torchcairn_find_libtorch)
  find_path(Torch_DIR TorchConfig.cmake HINTS ${ARGN} PATH_SUFFIXES Torch share/cmake/Torch)
  cmake_path(SET _torch_root NORMALIZE "${Torch_DIR}/../../..")
  file(GLOB _torch_gpu_libraries
    ${_torch_root}lib/libtorch_cuda.so ${_torch_root}lib/libtorch_hip.so
    ${_torch_root}lib/libtorch_xpu.so)
  if(_torch_gpu_libraries AND EXISTS ${_torch_root}version.py)
    file(STRINGS ${_torch_root}version.py Torch_VERSION REGEX "^__version__")
    string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
    add_library(torch INTERFACE IMPORTED)
    set(TORCH_INCLUDE_DIRS ${_torch_root}include ${_torch_root}include/torch/csrc/api/include)
    target_include_directories(torch INTERFACE ${TORCH_INCLUDE_DIRS})
    target_compile_definitions(torch INTERFACE USE_C10D_GLOO USE_DISTRIBUTED USE_RPC USE_TENSORPIPE)
    # Nothing refers to libtorch.so by symbol, yet it is what loads the GPU kernels.
    target_link_libraries(torch INTERFACE
      "-Wl,--push-state,--no-as-needed" ${_torch_root}lib/libtorch.so "-Wl,--pop-state"
      ${_torch_root}lib/libtorch_cpu.so ${_torch_root}lib/libc10.so)
    set(Torch_FOUND TRUE)
  elseif(Torch_DIR)
    find_package(Torch)
  else()
    set(Torch_FOUND FALSE)
  endif()
endmacro()
