# What an outside project finds with find_package(torchcairn).
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/torchcairn)
configure_package_config_file(cmake/torchcairnConfig.cmake.in torchcairnConfig.cmake
  INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(torchcairnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY plugin/include/torchcairn DESTINATION include)
install(FILES
  ${PROJECT_BINARY_DIR}/torchcairnConfig.cmake
  ${PROJECT_BINARY_DIR}/torchcairnConfigVersion.cmake
  cmake/LibTorch.cmake
  DESTINATION ${package_dir})

# For pkg-config. LibTorch has no such file, so these name it too. The wheel has one for each binding.
foreach(minor IN LISTS torch_minors)
  set(pc_name torchcairn)
  set(pc_libraries -ltorchcairn)
  if(TORCHCAIRN_LIBTORCHES)
    set(pc_name torchcairn-torch${minor})
    string(APPEND pc_libraries " -ltorchcairn_torch${minor} -ltorchcairn_core")
    set(pc_torch "\${prefix}/../torch")
  else()
    find_path(pc_headers torch/library.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE)
    get_filename_component(pc_torch "${pc_headers}/.." ABSOLUTE)
  endif()
  configure_file(cmake/torchcairn.pc.in ${pc_name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${pc_name}.pc DESTINATION lib/pkgconfig)
endforeach()

# The licences of the code that is compiled in or brought along: its name, and its Debian package.
if(bundles_libraries)
  foreach(names
      "cli11;libcli11-dev" "libcrc32c;libcrc32c-dev" "libprotobuf;libprotobuf-dev"
      "nlohmann_json;nlohmann-json3-dev" "snappy;libsnappy-dev" "xxhash;libxxhash-dev"
      "fmt;libfmt-dev" "zstd;libzstd-dev")
    list(POP_FRONT names name debian)
    install_notice(${name} library
      ${fetched}/share/licenses/${name}/* /usr/share/doc/${debian}/copyright)
  endforeach()
  list(GET TORCH_INCLUDE_DIRS 0 headers)
  install_notice(pytorch library
    ${headers}/../../torch-*.dist-info/licenses/* ${headers}/../../torch-*.dist-info/LICENSE)
endif()
