target_include_directories(torchcairn PRIVATE .)
target_sources(torchcairn PRIVATE
  library.cc
  tensor_ops.cc
)
add_subdirectory(shim)
