# Runs at install time. A process may hold another Protobuf or Arrow than ours, and the dynamic
# linker would mix the two: it knows libraries and symbols by name alone. So our copies get file
# names and symbol names of their own.

function(dynamic_symbols result kind)
  execute_process(COMMAND ${NM} --dynamic --portability ${kind} ${ARGN}
    OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^ \n]+ [B-Za-z] " names "${table}")
  list(TRANSFORM names REPLACE " . $" "")
  set(${result} ${names} PARENT_SCOPE)
endfunction()

# Copies what the library `built` needs and `pattern` matches into `directory`, and makes the
# library's installed copy there use it.
function(make_private_copies built pattern directory)
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${built} RESOLVED_DEPENDENCIES_VAR originals
    PRE_INCLUDE_REGEXES ${pattern} PRE_EXCLUDE_REGEXES ".")
  if(NOT originals)
    return()
  endif()

  dynamic_symbols(symbols --defined-only ${originals})
  list(TRANSFORM symbols REPLACE "@.*" "")
  list(REMOVE_DUPLICATES symbols)
  # A template that a library instantiates may also be one that the C++ runtime exports.
  dynamic_symbols(from_runtime --undefined-only ${built} ${originals})
  list(FILTER from_runtime INCLUDE REGEX "@(GLIBC|CXXABI|GCC)")
  list(TRANSFORM from_runtime REPLACE "@.*" "")
  list(REMOVE_ITEM symbols ${from_runtime})
  # The suffix keeps a name readable in a backtrace.
  list(TRANSFORM symbols REPLACE ".+" "\\0 \\0.torchcairn")
  list(JOIN symbols "\n" renaming)
  file(WRITE ${built}.renaming "${renaming}\n")

  cmake_path(GET built FILENAME files)
  foreach(original IN LISTS originals)
    cmake_path(GET original FILENAME soname)
    string(REGEX REPLACE "^lib" "libtorchcairn-" private ${soname})
    file(COPY_FILE ${original} ${directory}/${private})
    file(CHMOD ${directory}/${private} PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    list(APPEND files ${private})
    list(APPEND replacements --replace-needed ${soname} ${private})
  endforeach()
  foreach(file IN LISTS files)
    # One change a call: patchelf does not combine all of them.
    foreach(change "--set-soname;${file}" "${replacements}" "--set-rpath;$ORIGIN"
        "--rename-dynamic-symbols;${built}.renaming")
      execute_process(COMMAND ${PATCHELF} ${change} ${directory}/${file} COMMAND_ERROR_IS_FATAL ANY)
    endforeach()
  endforeach()
endfunction()
