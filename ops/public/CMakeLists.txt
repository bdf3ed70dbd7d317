target_sources(torchcairn PRIVATE
  layout_ops.cc
  library.cc
  manager_class.cc
  state_ops.cc
  tensor_ops.cc
)
# GCC takes a long tuple of IValues for one of the short ones that are stored inline.
set_source_files_properties(manager_class.cc TARGET_DIRECTORY torchcairn
  PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)
