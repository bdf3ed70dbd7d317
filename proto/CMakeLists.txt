# The generated code is compiled here alone, with no PyTorch include path in reach: PyPI's torch may
# bring protobuf headers of another version.
set(generated)
foreach(name object_graph manifest exchange tf_bundle)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/torchcairn/${name}.pb)
  add_custom_command(
    OUTPUT ${stem}.cc ${stem}.h
    COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR} torchcairn/${name}.proto
    DEPENDS torchcairn/${name}.proto protobuf::protoc)
  list(APPEND generated ${stem}.cc)
endforeach()

add_library(torchcairn_proto OBJECT ${generated})
target_include_directories(torchcairn_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(torchcairn_proto PUBLIC protobuf::libprotobuf)
