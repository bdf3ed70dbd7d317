# The install prefix is the package's directory, so the library lands in its lib/.
configure_file(built_with.py.in built_with.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/built_with.py DESTINATION _native)
install(DIRECTORY torchcairn/ DESTINATION . FILES_MATCHING
  PATTERN "*.py" PATTERN "*.pyi" PATTERN "py.typed" PATTERN "__pycache__" EXCLUDE)

# Libraries from a conda environment are that environment's to supply.
if(SKBUILD AND NOT EXISTS ${XXHASH_INCLUDE_DIR}/../conda-meta)
  install(CODE "set(library \"$<TARGET_FILE:torchcairn>\")")
  install(SCRIPT ${PROJECT_SOURCE_DIR}/cmake/Bundle.cmake)
endif()
