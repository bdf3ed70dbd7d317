# Runs at install time. A process may hold another Protobuf or Arrow than ours, and the dynamic
# linker would mix the two: it knows libraries and symbols by name alone. So our copies get file
# names and symbol names of their own.

if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()

function(dynamic_symbols result kind)
  execute_process(COMMAND ${NM} --dynamic --portability ${kind} ${ARGN}
    OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^ \n]+ [B-Za-z] " names "${table}")
  list(TRANSFORM names REPLACE " . $" "")
  set(${result} ${names} PARENT_SCOPE)
endfunction()

function(patch file)
  execute_process(COMMAND ${PATCHELF} ${ARGN} ${file} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# `directory` has the installed copy of the library or program `built`. This puts what that needs and
# `pattern` matches in the lib/ beside it, and makes it use those.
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

  cmake_path(GET built FILENAME name)
  execute_process(COMMAND ${PATCHELF} --print-rpath ${directory}/${name}
    OUTPUT_VARIABLE search_path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE ":" ";" search_path "${search_path}")
  file(MAKE_DIRECTORY ${directory}/../lib)
  # One change a call: patchelf does not combine all of them.
  foreach(original IN LISTS originals)
    cmake_path(GET original FILENAME soname)
    cmake_path(GET original PARENT_PATH home)
    string(REGEX REPLACE "^lib" "libtorchcairn-" private ${soname})
    set(copy ${directory}/../lib/${private})
    file(REMOVE ${copy})
    file(COPY_FILE ${original} ${copy})
    file(CHMOD ${copy} PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    patch(${copy} --set-soname ${private})
    patch(${copy} --set-rpath $ORIGIN)
    list(APPEND copies ${copy})
    list(APPEND replacements --replace-needed ${soname} ${private})
    # A conda environment goes on supplying the libraries that are not copied.
    if(NOT EXISTS ${home}/../conda-meta OR home MATCHES "/fetched/")
      list(REMOVE_ITEM search_path ${home})
    endif()
  endforeach()
  list(JOIN search_path ":" search_path)
  patch(${directory}/${name} --set-rpath ${search_path})
  foreach(file ${directory}/${name} ${copies})
    patch(${file} ${replacements})
    patch(${file} --rename-dynamic-symbols ${built}.renaming)
  endforeach()
endfunction()
