# The driver may be installed apart from the core, and has to agree with it on these headers.
set(seam driver.h ../../include/torchcairn/errors.h ../../include/torchcairn/file_system.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${seam})
foreach(header IN LISTS seam)
  file(READ ${header} text)
  string(SHA256 digest "${digest}${text}")
endforeach()
string(SUBSTRING ${digest} 0 8 digest)
file(CONFIGURE OUTPUT generated/driver_version.h
  CONTENT "#define TORCHCAIRN_DRIVER_VERSION \"${PROJECT_VERSION}+${digest}\"\n")
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)

target_sources(torchcairn_core PRIVATE loader.cc)
target_include_directories(torchcairn_core PRIVATE ${generated})
target_link_libraries(torchcairn_core PRIVATE ${CMAKE_DL_LIBS})

set(TORCHCAIRN_REMOTE AUTO CACHE STRING "Build the driver for s3://, gs:// and hdfs://: ON, OFF or AUTO")
if(NOT TORCHCAIRN_REMOTE)
  return()
endif()

# pyarrow's wheel comes first, since its Arrow needs no other library. Arrow's own package file is
# left alone: it searches for all that a static link would need.
if(torch_python)
  find_python_package(pyarrow ${torch_python} pyarrow)
endif()
if(pyarrow)
  file(GLOB arrow_libraries ${pyarrow}/libarrow.so.* ${pyarrow}/libarrow_gcs.so.*
    ${pyarrow}/libarrow_hdfs.so.*)
endif()
if(arrow_libraries)
  set(arrow_include ${pyarrow}/include)
  set(bundles_arrow ${SKBUILD})
else()
  unset(arrow_libraries)
  find_path(arrow_include arrow/filesystem/filesystem.h NO_CACHE)
  foreach(name arrow arrow_gcs arrow_hdfs)
    find_library(${name}_library ${name} NO_CACHE)
    if(${name}_library)
      list(APPEND arrow_libraries ${${name}_library})
    endif()
  endforeach()
endif()
if(arrow_include AND arrow_libraries)
  file(STRINGS ${arrow_include}/arrow/util/config.h arrow_version REGEX "define ARROW_VERSION_MAJOR")
  string(REGEX MATCH "[0-9]+" arrow_version "${arrow_version}")
endif()
if(arrow_version GREATER_EQUAL 21)
  include(${PROJECT_SOURCE_DIR}/cmake/AwsRuntime.cmake)
else()
  set(complaint "s3://, gs:// and hdfs:// need Arrow 21 or later. Run `pip install -U pyarrow`")
endif()
if(complaint)
  if(NOT TORCHCAIRN_REMOTE STREQUAL AUTO)
    message(FATAL_ERROR "${complaint}")
  endif()
  message(STATUS "Leaving out the remote driver: ${complaint}")
  return()
endif()

add_library(torchcairn_s3 OBJECT
  s3/bucket.cc s3/client.cc s3/connections.cc s3/crt.cc s3/download.cc s3/exchange.cc
  s3/settings.cc s3/signer.cc s3/upload.cc s3/xml.cc)
target_link_libraries(torchcairn_s3 PUBLIC torchcairn_settings Threads::Threads aws_runtime)
target_compile_definitions(torchcairn_s3 PRIVATE TORCHCAIRN_BUNDLES_OPENSSL=$<BOOL:${fetched_aws}>)
# The runtime's options are C structs, in which zero means the default.
target_compile_options(torchcairn_s3 PRIVATE -Wno-missing-field-initializers)

add_library(torchcairn_arrow OBJECT arrow_file_system.cc arrow_stores.cc)
target_include_directories(torchcairn_arrow SYSTEM PUBLIC ${arrow_include})
target_link_libraries(torchcairn_arrow PUBLIC torchcairn_settings Threads::Threads ${arrow_libraries})

# It has its own copy of the error classes, because a program that links the core statically
# exports none. Exceptions are matched by the name of their class, so they keep their kind.
add_library(torchcairn_remote MODULE connect.cc ../../base/errors.cc ../../base/text.cc)
target_include_directories(torchcairn_remote PRIVATE ${generated})
target_link_libraries(torchcairn_remote PRIVATE torchcairn_arrow torchcairn_s3)
target_link_options(torchcairn_remote PRIVATE LINKER:--no-undefined)
set_target_properties(torchcairn_remote PROPERTIES UNITY_BUILD OFF
  LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:torchcairn>)
add_dependencies(torchcairn_product torchcairn_remote)

# AWS's runtime is always a copy: pyarrow, on exit, would wait for the threads of a shared one.
set(private "^libaws|^libs2n")
if(fetched_aws)
  string(APPEND private "|^libcrypto")
  foreach(name IN LISTS aws_packages)
    string(REGEX REPLACE "=.*" "" name ${name})
    install_notice(${name} remote ${fetched_aws}/share/licenses/${name}/*)
  endforeach()
endif()
# With an Arrow of its own, the driver outlasts any change of pyarrow.
if(bundles_arrow)
  string(APPEND private "|^libarrow")
  install_notice(arrow remote ${pyarrow}-*.dist-info/licenses/* ${pyarrow}-*.dist-info/*.txt)
  foreach(directory IN LISTS TORCHCAIRN_ARROW_NOTICES)
    install(DIRECTORY ${directory} DESTINATION share/torchcairn/notices COMPONENT remote)
  endforeach()
  install_notice(fmt remote ${fetched}/share/licenses/fmt/*)
endif()
install_with_private_copies(torchcairn_remote lib remote "${private}")
