# A binding is all the code that includes LibTorch, compiled for one minor version of it. adapters/
# and ops/ add their sources to this list.
add_library(torchcairn_binding INTERFACE)
target_sources(torchcairn_binding INTERFACE ../group/c10d_group.cc)

function(add_binding name minor core)
  add_library(${name} SHARED)
  target_link_libraries(${name}
    PRIVATE torchcairn_settings torchcairn_binding Threads::Threads ${CMAKE_DL_LIBS} ${core}
    PUBLIC libtorch${minor})
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE 14)
endfunction()

function(add_selector name minors)
  add_library(${name} SHARED selector.cc)
  list(JOIN minors ", " minors)
  target_compile_definitions(${name} PRIVATE TORCHCAIRN_TORCH_MINORS="${minors}")
  target_link_libraries(${name} PRIVATE torchcairn_settings ${CMAKE_DL_LIBS})
endfunction()

# A process that has not loaded LibTorch yet gets that of the package beside this one.
if(TORCHCAIRN_PYTHON)
  list(APPEND CMAKE_INSTALL_RPATH $ORIGIN/../../torch/lib)
endif()

set(whole_core $<LINK_LIBRARY:WHOLE_ARCHIVE,torchcairn_core>)
if(TORCHCAIRN_LIBTORCHES)
  # The bindings share one core, and libtorchcairn.so selects among them.
  set_target_properties(torchcairn_core PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(torchcairn_core PRIVATE -fno-semantic-interposition)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(torchcairn_shared_core SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  set_target_properties(torchcairn_shared_core PROPERTIES OUTPUT_NAME torchcairn_core)
  target_link_libraries(torchcairn_shared_core PRIVATE ${whole_core})
  target_link_options(torchcairn_shared_core
    PRIVATE LINKER:--no-undefined,-Bsymbolic-functions
            LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/core_exports.map
    INTERFACE LINKER:--allow-shlib-undefined)
  install_with_libraries(torchcairn_shared_core lib library)

  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)
  add_selector(torchcairn "${torch_minors}")
  install(TARGETS torchcairn LIBRARY DESTINATION lib)
  foreach(minor IN LISTS torch_minors)
    add_binding(torchcairn_torch${minor} ${minor} torchcairn_shared_core)
    add_dependencies(torchcairn torchcairn_torch${minor})
    install(TARGETS torchcairn_torch${minor} LIBRARY DESTINATION lib)
  endforeach()
else()
  # For one LibTorch, libtorchcairn.so is all of it, and -ltorchcairn is all that a program needs.
  add_binding(torchcairn ${torch_minors} ${whole_core})
  add_library(torchcairn::torchcairn ALIAS torchcairn)
  target_include_directories(torchcairn INTERFACE ../include)
  install_with_libraries(torchcairn lib library)
  if(TORCHCAIRN_DEVELOPER)
    add_selector(selector_under_test ${torch_minors})
    set_target_properties(selector_under_test PROPERTIES BUILD_RPATH ${Torch_DIR}/../../../lib)
  endif()
endif()
