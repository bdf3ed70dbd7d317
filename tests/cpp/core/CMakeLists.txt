add_cairn_test(core_test
  SHARDS 6
  SOURCES
    base_test.cc
    layout_test.cc
    graph_test.cc
    match_test.cc
    match_optimizer_test.cc
    match_property_test.cc
    format_test.cc
    damage_test.cc
    limits_test.cc
    checksum_test.cc
    delta_test.cc
    engine_test.cc
    durability_test.cc
    system_call_test.cc
    group_test.cc
    operation_test.cc
    manager_test.cc
    run_model_test.cc
    nodes_test.cc
    writers_test.cc
    mounts_test.cc
    buckets_test.cc
    threads_test.cc
    serving_test.cc
  LIBRARIES torchcairn_core)

# This one spends its time in its own file system.
set_source_files_properties(run_model_test.cc PROPERTIES COMPILE_OPTIONS -O1)

# system_call_test.cc stands between the POSIX driver and these.
foreach(call open close preadv writev fsync rename unlink mkdir)
  target_link_options(core_test PRIVATE LINKER:--wrap=${call})
endforeach()
