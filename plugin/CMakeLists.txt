# Everything but the adapters and the c10d group is free of PyTorch. It compiles in seconds a file,
# and its tests run without LibTorch.

# A kernel, once for each instruction set. format/hash.cc and format/patch.cc pick one at run time.
function(add_kernel kind set)
  string(TOLOWER ${kind}_kernel source)
  add_library(${source}_${set} OBJECT format/${source}.cc)
  target_link_libraries(${source}_${set} PRIVATE torchcairn_settings)
  target_include_directories(${source}_${set} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_compile_definitions(${source}_${set} PRIVATE TORCHCAIRN_KERNEL=k${set}${kind}Kernel)
  target_compile_options(${source}_${set} PRIVATE ${ARGN})
  target_sources(torchcairn_core PRIVATE $<TARGET_OBJECTS:${source}_${set}>)
endfunction()

add_library(torchcairn_core STATIC
  base/call_lock.cc
  base/dtype.cc
  base/errors.cc
  base/language.cc
  base/log.cc
  base/pages.cc
  base/parallel.cc
  base/progress_meter.cc
  base/text.cc
  base/value.cc
  layout/box.cc
  layout/box_index.cc
  layout/coverage.cc
  layout/layout_text.cc
  layout/memory_order.cc
  layout/mesh.cc
  layout/sharding.cc
  graph/choice.cc
  graph/exclusion.cc
  graph/fit.cc
  graph/graph.cc
  graph/graph_union.cc
  graph/inference.cc
  graph/keyed.cc
  graph/keys.cc
  graph/optimizers.cc
  graph/partial_weights.cc
  graph/published.cc
  graph/ranks.cc
  graph/renaming.cc
  graph/saved_view.cc
  graph/stages.cc
  graph/tensor_finder.cc
  match/ledger.cc
  match/live_view.cc
  match/match.cc
  match/matching.cc
  match/objects.cc
  match/optimizer_checks.cc
  match/optimizer_pairs.cc
  match/optimizer_positions.cc
  match/optimizer_results.cc
  match/rank_choice.cc
  match/reads.cc
  match/results.cc
  match/status.cc
  storage/direct_reading.cc
  storage/lfs_pointer.cc
  storage/location.cc
  storage/posix_file_system.cc
  storage/posix_permissions.cc
  storage/privacy.cc
  storage/space.cc
  storage/stale_caches.cc
  storage/temporary_directory.cc
  format/assets.cc
  format/commit.cc
  format/deltas.cc
  format/exposure.cc
  format/file_copy.cc
  format/graph_codec.cc
  format/hash.cc
  format/manifest.cc
  format/message_limits.cc
  format/names.cc
  format/patch.cc
  format/receipts.cc
  format/records_codec.cc
  format/removal.cc
  format/safetensors_header.cc
  format/save_audience.cc
  format/save_files.cc
  format/sealed.cc
  format/sections.cc
  format/torch_frame.cc
  group/channel.cc
  group/group.cc
  group/heartbeat.cc
  group/leader.cc
  group/member.cc
  group/operation.cc
  group/peer_watch.cc
  group/store_thread.cc
  group/store_transport.cc
  engine/array.cc
  engine/array_copy.cc
  engine/baseline.cc
  engine/change_watch.cc
  engine/checksum.cc
  engine/decoded_files.cc
  engine/device.cc
  engine/file_encoding.cc
  engine/held_files.cc
  engine/non_finite.cc
  engine/pieced_array.cc
  engine/pinned_memory.cc
  engine/range_check.cc
  engine/reader.cc
  engine/reordered_array.cc
  engine/samples.cc
  engine/scratch.cc
  engine/snapshot.cc
  engine/tensor_slice.cc
  engine/writer.cc
  live/live_state.cc
  live/state_check.cc
  restore/broadcast.cc
  restore/chain.cc
  restore/library_files.cc
  restore/load.cc
  restore/merged_counts.cc
  restore/native_source.cc
  restore/prepared_restore.cc
  restore/restore.cc
  restore/restore_outcome.cc
  restore/shared_memory.cc
  restore/source.cc
  save/added_extras.cc
  save/background.cc
  save/delta_round.cc
  save/earlier_files.cc
  save/exposed_files.cc
  save/narrowing.cc
  save/offer.cc
  save/outline.cc
  save/rank_contents.cc
  save/reuse.cc
  save/save.cc
  save/save_plan.cc
  save/save_stages.cc
  save/save_target.cc
  save/single_file.cc
  save/snapshot_memory.cc
  nodes/node_files.cc
  nodes/node_folder.cc
  nodes/node_map.cc
  nodes/shipping.cc
  nodes/spread_checkpoint.cc
  run/anchors.cc
  run/bases.cc
  run/directory_tier.cc
  run/fresh_start.cc
  run/history.cc
  run/history_guard.cc
  run/leftovers.cc
  run/lineage.cc
  run/naming.cc
  run/node_tier.cc
  run/persister.cc
  run/pruner.cc
  run/retention.cc
  run/run.cc
  run/run_record.cc
  run/series.cc
  run/step.cc
  run/step_index.cc
  training/cost_log.cc
  training/epoch_loop.cc
  training/loops.cc
  training/manager_core.cc
  training/missed_assets.cc
  training/pace.cc
  training/repeated_step.cc
  training/schedule.cc
  training/settings.cc
  training/signals.cc
  training/state_watch.cc
  training/step_offer.cc
  training/unsaved_step.cc
  training/warm_start.cc
  serving/candidates.cc
  serving/follower_core.cc
  serving/host_copy.cc
  serving/known_weights.cc
  serving/served_step.cc
  serving/step_choice.cc
  serving/switchboard.cc
  serving/tally.cc
  serving/weight_feed.cc
  $<TARGET_OBJECTS:torchcairn_proto>
)
target_link_libraries(torchcairn_core PUBLIC torchcairn_settings Threads::Threads PRIVATE torchcairn_proto)
target_compile_definitions(torchcairn_core PRIVATE TORCHCAIRN_VERSION="${PROJECT_VERSION}")
# Its threads and its handlers for exit and fork would outlive a dlclose() of the library.
target_link_options(torchcairn_core INTERFACE LINKER:-z,nodelete)
# It configures {fmt}, so it has to be the first to include it.
set_source_files_properties(base/text.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_kernel(Hash Baseline -O2)
add_kernel(Delta Baseline -O3)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel(Hash Avx2 -O2 -mavx2)
  add_kernel(Hash Avx512 -O2 -mavx512f)
  add_kernel(Delta Avx2 -O3 -mavx2 -mbmi2 -mpopcnt)
  add_kernel(Delta Avx512 -O3 -mavx512bw -mavx512vbmi2 -mavx512vpopcntdq -mbmi2 -mpopcnt)
endif()

add_subdirectory(binding)
add_subdirectory(storage/remote)
add_subdirectory(interop)
add_subdirectory(analysis)
add_subdirectory(adapters)
add_subdirectory(cli)
