# A library of its own only because numbers.cc needs further headers. They are searched last, since
# LibTorch's {fmt} may not be the core's.
add_library(torchcairn_numbers OBJECT numbers.cc)
list(TRANSFORM TORCH_INCLUDE_DIRS PREPEND -idirafter OUTPUT_VARIABLE torch_headers)
target_compile_options(torchcairn_numbers PRIVATE ${torch_headers})
target_link_libraries(torchcairn_numbers PRIVATE torchcairn_settings)
if(TORCHCAIRN_LIBTORCHES)
  set_target_properties(torchcairn_numbers PROPERTIES CXX_VISIBILITY_PRESET default)
endif()

target_sources(torchcairn_core PRIVATE
  average.cc
  compare.cc
  diff.cc
  slab_batch.cc
  statistics.cc
  $<TARGET_OBJECTS:torchcairn_numbers>
)
