# The command does not link LibTorch, which takes a second to load.
add_executable(torchcairn_command
  casting_array.cc
  commands.cc
  convert.cc
  diff.cc
  gc.cc
  graphviz.cc
  input.cc
  json.cc
  ls.cc
  main.cc
  progress.cc
  python.cc
  runs.cc
  show.cc
  stats.cc
  terminal.cc
  tree.cc
  verify.cc
)
target_link_libraries(torchcairn_command PRIVATE
  torchcairn_settings Threads::Threads CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(torchcairn_command PROPERTIES OUTPUT_NAME torchcairn)
# Parsing arguments takes no time, and optimising CLI11 a lot.
set_source_files_properties(commands.cc PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(torchcairn_command PRIVATE TORCHCAIRN_VERSION="${PROJECT_VERSION}")

add_dependencies(torchcairn_product torchcairn_command)
if(TARGET torchcairn_shared_core)
  target_link_libraries(torchcairn_command PRIVATE torchcairn_shared_core)
  install(TARGETS torchcairn_command RUNTIME DESTINATION bin COMPONENT command)
else()
  target_link_libraries(torchcairn_command PRIVATE torchcairn_core)
  set_target_properties(torchcairn_command PROPERTIES ENABLE_EXPORTS ON)
  install_with_libraries(torchcairn_command bin command)
endif()
if(SKBUILD)
  # Beside the package, whose import would import torch.
  install(FILES launcher.py DESTINATION ${SKBUILD_PLATLIB_DIR} RENAME _torchcairn_launcher.py
          COMPONENT command)
endif()
