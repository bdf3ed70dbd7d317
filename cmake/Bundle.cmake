# Makes an installation independent of the machine that built it.

# Installs private copies of the libraries that `target` needs and whose names match `pattern`. Call
# it after install(TARGETS).
function(install_private_libraries target pattern component)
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
      \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib\")"
    COMPONENT ${component})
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
