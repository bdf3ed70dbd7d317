# Defines `target` for the LibTorch in a wheel's torch/ directory, and sets Torch_VERSION.
function(torchcairn_import_torch_wheel target root)
  file(STRINGS ${root}/version.py version REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
  set(Torch_VERSION ${version} PARENT_SCOPE)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE
    ${root}/include ${root}/include/torch/csrc/api/include)
  target_compile_definitions(${target} INTERFACE
    USE_C10D_GLOO USE_DISTRIBUTED USE_RPC USE_TENSORPIPE)
  # A program loads all three even if it calls none: libtorch.so is what loads the GPU kernels, and
  # torchcairn's own libraries may not know where the others are.
  target_link_libraries(${target} INTERFACE "-Wl,--push-state,--no-as-needed"
    ${root}/lib/libtorch.so ${root}/lib/libtorch_cpu.so ${root}/lib/libc10.so "-Wl,--pop-state")
endfunction()

# torchcairn_find_libtorch([hint...]) is find_package(Torch), except that it also takes the GPU
# builds that pip installs. Their package file insists on a CUDA or ROCm toolkit, which nothing here
# needs. Defines the target `torch`, TORCH_INCLUDE_DIRS, Torch_DIR, Torch_VERSION and Torch_FOUND.
macro(torchcairn_find_libtorch)
  find_path(Torch_DIR TorchConfig.cmake HINTS ${ARGN} PATH_SUFFIXES Torch share/cmake/Torch)
  get_filename_component(_torch_root "${Torch_DIR}/../../.." ABSOLUTE)
  file(GLOB _torch_gpu_libraries
    ${_torch_root}/lib/libtorch_cuda.so ${_torch_root}/lib/libtorch_hip.so
    ${_torch_root}/lib/libtorch_xpu.so)
  if(_torch_gpu_libraries AND EXISTS ${_torch_root}/version.py)
    torchcairn_import_torch_wheel(torch ${_torch_root})
    get_target_property(TORCH_INCLUDE_DIRS torch INTERFACE_INCLUDE_DIRECTORIES)
    set(Torch_FOUND TRUE)
  elseif(Torch_DIR)
    find_package(Torch)
    # conda's package file counts on conda's compiler to find the environment's headers.
    find_path(_torch_headers torch/library.h NO_CACHE NO_DEFAULT_PATH
      PATHS ${TORCH_INCLUDE_DIRS} ${_torch_root}/../../../../include ${_torch_root}/include)
    if(TARGET torch AND _torch_headers)
      target_include_directories(torch INTERFACE ${_torch_headers})
      list(APPEND TORCH_INCLUDE_DIRS ${_torch_headers})
    endif()
  else()
    set(Torch_FOUND FALSE)
  endif()
endmacro()
