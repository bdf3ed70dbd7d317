# What an outside project finds with find_package(torchcairn).
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/torchcairn)
configure_package_config_file(cmake/torchcairnConfig.cmake.in torchcairnConfig.cmake
  INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(torchcairnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS torchcairn LIBRARY DESTINATION lib)
install(DIRECTORY plugin/include/torchcairn DESTINATION include)
install(FILES
  ${PROJECT_BINARY_DIR}/torchcairnConfig.cmake
  ${PROJECT_BINARY_DIR}/torchcairnConfigVersion.cmake
  cmake/LibTorch.cmake
  DESTINATION ${package_dir})
