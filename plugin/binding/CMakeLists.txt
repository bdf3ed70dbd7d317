# A binding is all the code that includes LibTorch, compiled for one minor version of it. adapters/
# and ops/ add their sources to this list.
add_library(torchcairn_binding INTERFACE)
target_sources(torchcairn_binding INTERFACE ../group/c10d_group.cc)

# libtorchcairn.so loads the binding that suits the process.
add_library(torchcairn SHARED selector.cc)
add_library(torchcairn::torchcairn ALIAS torchcairn)
list(JOIN torch_minors ", " minors_text)
target_compile_definitions(torchcairn PRIVATE TORCHCAIRN_TORCH_MINORS="${minors_text}")
target_include_directories(torchcairn INTERFACE ../include)
list(GET torch_minors 0 first)
target_link_libraries(torchcairn
  PRIVATE torchcairn_settings ${CMAKE_DL_LIBS}
  INTERFACE torchcairn_torch${first})

foreach(minor IN LISTS torch_minors)
  set(binding torchcairn_torch${minor})
  add_library(${binding} SHARED)
  target_link_libraries(${binding} PRIVATE torchcairn_settings torchcairn_binding Threads::Threads)
  target_link_libraries(${binding} PUBLIC torchcairn_shared_core libtorch${minor})
  target_link_options(${binding} PRIVATE LINKER:--no-undefined)
  set_target_properties(${binding} PROPERTIES UNITY_BUILD_BATCH_SIZE 14)
  add_dependencies(torchcairn ${binding})
  list(APPEND bindings ${binding})
endforeach()

# A process that has not loaded LibTorch yet gets that of the package beside this one, or else the
# one that it was built with.
if(TORCHCAIRN_PYTHON)
  list(APPEND CMAKE_INSTALL_RPATH $ORIGIN/../../torch/lib)
endif()
if(NOT TORCHCAIRN_LIBTORCHES)
  get_filename_component(torch_libraries ${Torch_DIR}/../../../lib ABSOLUTE)
  list(APPEND CMAKE_INSTALL_RPATH ${torch_libraries})
endif()
set_target_properties(torchcairn ${bindings} PROPERTIES
  INSTALL_RPATH "${CMAKE_INSTALL_RPATH}" INSTALL_RPATH_USE_LINK_PATH OFF)
install(TARGETS torchcairn ${bindings} LIBRARY DESTINATION lib)
