# The install prefix is the package's directory, so the library lands in its lib/.
configure_file(built_with.py.in built_with.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/built_with.py DESTINATION _native)
# Beside the package, whose import would load the library.
if(SKBUILD)
  install(FILES _torchcairn_vllm.py DESTINATION ${SKBUILD_PLATLIB_DIR})
else()
  install(FILES _torchcairn_vllm.py DESTINATION ..)
endif()
install(DIRECTORY torchcairn/ DESTINATION . FILES_MATCHING
  PATTERN "*.py" PATTERN "*.pyi" PATTERN "py.typed" PATTERN "__pycache__" EXCLUDE)
