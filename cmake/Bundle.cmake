# Run at install time for a wheel, which must work where the development packages are absent: copies
# the system libraries that `library` needs, with their licences. zlib is not copied, since
# Python needs it too.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
  PRE_INCLUDE_REGEXES "^lib(protobuf|snappy|crc32c)" PRE_EXCLUDE_REGEXES ".")
foreach(file IN LISTS needed)
  cmake_path(GET file FILENAME soname)
  file(REAL_PATH ${file} file)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${soname})
  string(REGEX MATCH "^lib[a-z0-9]+" name ${soname})
  if(EXISTS /usr/share/doc/${name}-dev/copyright)
    file(REAL_PATH /usr/share/doc/${name}-dev/copyright licence)
    file(INSTALL ${licence} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name}.copyright)
  endif()
endforeach()
