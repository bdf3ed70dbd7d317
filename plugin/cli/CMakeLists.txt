find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json REQUIRED)

# The command does not link LibTorch, which takes a second to load.
add_executable(torchcairn_command
  casting_array.cc
  commands.cc
  compare.cc
  convert.cc
  diff.cc
  gc.cc
  graphviz.cc
  input.cc
  json.cc
  ls.cc
  main.cc
  numbers.cc
  progress.cc
  python.cc
  show.cc
  terminal.cc
  tree.cc
  verify.cc
)
target_link_libraries(torchcairn_command PRIVATE
  torchcairn_core CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(torchcairn_command PROPERTIES OUTPUT_NAME torchcairn ENABLE_EXPORTS ON)
# Parsing arguments takes no time, and optimising CLI11 a lot.
set_source_files_properties(commands.cc PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS TORCHCAIRN_VERSION="${PROJECT_VERSION}")
set_source_files_properties(numbers.cc PROPERTIES INCLUDE_DIRECTORIES "${TORCH_INCLUDE_DIRS}")

add_dependencies(torchcairn_product torchcairn_command)
install(TARGETS torchcairn_command RUNTIME DESTINATION bin)
if(SKBUILD)
  install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME torchcairn)
endif()
