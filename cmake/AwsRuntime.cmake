# Makes the target aws_runtime: the C libraries of the AWS Common Runtime that the S3 driver uses.
# Sets `fetched_aws` if they came from conda-forge, and `complaint` if they cannot be had. Unlike
# AWS's C++ SDK, these builds ask no more of the system than manylinux_2_28 allows.

set(aws_packages
  aws-c-auth=0.10.4 aws-c-cal=0.9.14 aws-c-common=0.14.2 aws-c-compression=0.3.2 aws-c-http=0.11.0
  aws-c-io=0.27.3 aws-c-sdkutils=0.2.7 aws-checksums=0.2.10 openssl=3.6.5 s2n=1.7.5)

# conda-forge's Arrow brings them along. The headers name no version, so a recent function tells.
find_path(aws_include aws/auth/credentials.h NO_CACHE)
if(aws_include AND (TORCHCAIRN_FETCH STREQUAL AUTO OR NOT TORCHCAIRN_FETCH))
  file(STRINGS ${aws_include}/aws/common/xml_parser.h is_recent REGEX "append_unescaped_xml")
endif()
if(NOT is_recent AND NOT TORCHCAIRN_FETCH)
  set(complaint "s3:// needs aws-c-auth 0.10.4 or later. Install it, or pass -DTORCHCAIRN_FETCH=AUTO")
elseif(NOT is_recent)
  fetch_packages(fetched_aws complaint ${aws_packages})
  set(aws_include ${fetched_aws}/include)
endif()
if(complaint)
  return()
endif()

add_library(aws_runtime INTERFACE)
target_include_directories(aws_runtime SYSTEM INTERFACE ${aws_include})
foreach(name aws-c-auth aws-c-cal aws-c-common aws-c-http aws-c-io aws-c-sdkutils aws-checksums crypto)
  find_library(${name}_library ${name} HINTS ${aws_include}/../lib NO_CMAKE_PATH
    NO_CMAKE_ENVIRONMENT_PATH NO_CACHE REQUIRED)
  target_link_libraries(aws_runtime INTERFACE ${${name}_library})
endforeach()
