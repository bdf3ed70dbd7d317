add_cairn_test(core_test
  SOURCES
    base_test.cc
    layout_test.cc
    graph_test.cc
    format_test.cc
    engine_test.cc
    durability_test.cc
    group_test.cc
    manager_test.cc
  LIBRARIES torchcairn_core)
