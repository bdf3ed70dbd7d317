# Makes an installation independent of the machine that built it.

# Installs `target`, with private copies of the libraries that it needs and `pattern` matches.
function(install_with_private_copies target directory component pattern)
  install(TARGETS ${target} DESTINATION ${directory} COMPONENT ${component})
  find_program(PATCHELF patchelf)
  if(PATCHELF)
    execute_process(COMMAND ${PATCHELF} --help OUTPUT_VARIABLE help ERROR_VARIABLE help)
  endif()
  if(NOT help MATCHES rename-dynamic-symbols)
    unset(PATCHELF CACHE)
    message(FATAL_ERROR "torchcairn needs patchelf 0.18 or later. Run `pip install patchelf`")
  endif()
  install(CODE "
    include(\"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/PrivateCopies.cmake\")
    set(NM \"${CMAKE_NM}\")
    set(PATCHELF \"${PATCHELF}\")
    set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")
    make_private_copies(\"$<TARGET_FILE:${target}>\" \"${pattern}\"
      \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${directory}\")"
    COMPONENT ${component})
endfunction()

# Installs a target that holds the core, and what that needs if the system cannot be relied on for it.
function(install_with_libraries target directory component)
  if(bundles_libraries)
    # Not zlib, which every system has.
    install_with_private_copies(${target} ${directory} ${component} "^lib(protobuf|snappy|crc32c|zstd)")
  else()
    install(TARGETS ${target} DESTINATION ${directory} COMPONENT ${component})
  endif()
endfunction()

# Installs the files that match the first of the patterns to match any, as the notice for `name`.
function(install_notice name component)
  foreach(pattern IN LISTS ARGN)
    file(GLOB files LIST_DIRECTORIES false ${pattern})
    foreach(file IN LISTS files)
      file(REAL_PATH ${file} file)
      install(FILES ${file} DESTINATION share/torchcairn/notices/${name} COMPONENT ${component})
    endforeach()
    if(files)
      return()
    endif()
  endforeach()
  message(STATUS "Found no licence to install for ${name}")
endfunction()
