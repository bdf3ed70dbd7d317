target_sources(torchcairn_binding INTERFACE
  layout_ops.cc
  library.cc
  manager_class.cc
  state_ops.cc
  tensor_ops.cc
)
# GCC takes a long tuple of IValues for one of the short ones that are stored inline.
target_compile_options(torchcairn_binding INTERFACE -Wno-array-bounds)
