target_sources(torchcairn_core PRIVATE
  address.cc
  assembly.cc
  file_set.cc
  file_source.cc
  find.cc
  foreign_keys.cc
  foreign_source.cc
  formats.cc
  joined_source.cc
  loaded_source.cc
  open.cc
  rank_files.cc
  archives/archive.cc
  archives/classes.cc
  archives/contents.cc
  archives/dcp.cc
  archives/dcp_items.cc
  archives/exported.cc
  archives/numpy.cc
  archives/optimizer.cc
  archives/pickle.cc
  archives/plain.cc
  archives/rank_file.cc
  archives/saved.cc
  archives/script.cc
  archives/slices.cc
  archives/source.cc
  archives/tensors.cc
  archives/values.cc
  archives/view.cc
  archives/zero.cc
  archives/zero_buffers.cc
  archives/zip.cc
  convert/chosen_part.cc
  convert/claim.cc
  convert/conversion.cc
  convert/convert.cc
  convert/input.cc
  convert/native_writer.cc
  convert/publishing.cc
  convert/staging.cc
  convert/torch_export.cc
  hub/configs.cc
  hub/names.cc
  hub/side_files.cc
  runs/copy.cc
  runs/mirror.cc
  runs/other_files.cc
  runs/rewrite.cc
  runs/trim.cc
  safetensors/header.cc
  safetensors/named_tensors.cc
  safetensors/source.cc
  safetensors/writer.cc
  tensorflow/bundle.cc
  tensorflow/crc32c.cc
  tensorflow/source.cc
  tensorflow/table.cc
  tensorflow/writer.cc
)

target_include_directories(torchcairn_core SYSTEM PRIVATE ${SNAPPY_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(torchcairn_core PRIVATE
  nlohmann_json::nlohmann_json ZLIB::ZLIB ${SNAPPY_LIBRARY} ${ZSTD_LIBRARY})

# Debian does not have it. A table then does the work of the CPU's instruction, far more slowly.
if(Crc32c_FOUND)
  target_link_libraries(torchcairn_core PRIVATE Crc32c::crc32c)
  target_compile_definitions(torchcairn_core PRIVATE TORCHCAIRN_HAS_CRC32C)
endif()
