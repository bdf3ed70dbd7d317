target_sources(torchcairn_core PRIVATE
  address.cc
  file_source.cc
  find.cc
  foreign_source.cc
  formats.cc
  joined_source.cc
  open.cc
  convert/claim.cc
  convert/conversion.cc
  convert/convert.cc
  convert/input.cc
  convert/native_writer.cc
  convert/staging.cc
  hub/configs.cc
  hub/names.cc
  hub/side_files.cc
  libtorch/archive.cc
  libtorch/classes.cc
  libtorch/contents.cc
  libtorch/exported.cc
  libtorch/optimizer.cc
  libtorch/pickle.cc
  libtorch/script.cc
  libtorch/source.cc
  libtorch/values.cc
  libtorch/view.cc
  libtorch/zip.cc
  pickle/chunked_source.cc
  pickle/torch_export.cc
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

target_include_directories(torchcairn_core SYSTEM PRIVATE ${SNAPPY_INCLUDE_DIR})
target_link_libraries(torchcairn_core PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB ${SNAPPY_LIBRARY})

# Debian does not have it. A table then does the work of the CPU's instruction, far more slowly.
if(Crc32c_FOUND)
  target_link_libraries(torchcairn_core PRIVATE Crc32c::crc32c)
  target_compile_definitions(torchcairn_core PRIVATE TORCHCAIRN_HAS_CRC32C)
endif()
