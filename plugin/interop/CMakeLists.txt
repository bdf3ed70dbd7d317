target_sources(torchcairn_core PRIVATE
  file_source.cc
  foreign_source.cc
  open.cc
  convert/conversion.cc
  convert/convert.cc
  convert/native_writer.cc
  convert/staging.cc
  pickle/chunked_source.cc
  pickle/torch_export.cc
  safetensors/header.cc
  safetensors/source.cc
  safetensors/writer.cc
  tensorflow/bundle.cc
  tensorflow/crc32c.cc
  tensorflow/source.cc
  tensorflow/table.cc
  tensorflow/writer.cc
)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(ZLIB REQUIRED)
find_path(SNAPPY_INCLUDE_DIR snappy.h REQUIRED)
find_library(SNAPPY_LIBRARY snappy REQUIRED)
target_include_directories(torchcairn_core SYSTEM PRIVATE ${SNAPPY_INCLUDE_DIR})
target_link_libraries(torchcairn_core PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB ${SNAPPY_LIBRARY})

# Debian does not have it. A table then does the work of the CPU's instruction, far more slowly.
find_package(Crc32c CONFIG QUIET)
if(Crc32c_FOUND)
  target_link_libraries(torchcairn_core PRIVATE Crc32c::crc32c)
  set_source_files_properties(tensorflow/crc32c.cc TARGET_DIRECTORY torchcairn_core
    PROPERTIES COMPILE_DEFINITIONS TORCHCAIRN_HAS_CRC32C)
endif()
