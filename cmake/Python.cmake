# Finds the packages of the Python that torchcairn is being built for.

# Sets `result` to the directory of a package of `python`, or to nothing. pip hides the user's
# packages from a build through environment variables, and -E ignores those.
function(find_python_package result python name)
  set(${result} "" PARENT_SCOPE)
  foreach(flag -B -E)
    execute_process(
      COMMAND ${python} ${flag} -c
        "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      WORKING_DIRECTORY /
      OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(directory)
      set(${result} ${directory} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# uv builds in an environment of its own, and does not say which one it installs into. These are
# the ones that it would choose, in its order: the active one, the nearest .venv, then any on PATH.
function(pythons_around result)
  string(REPLACE ":" ";" directories "$ENV{PATH}")
  foreach(directory IN LISTS directories)
    if(EXISTS "${directory}/../pyvenv.cfg")
      list(APPEND active "${directory}")
    endif()
  endforeach()
  set(parent "$ENV{PWD}")
  set(directory "")
  while(NOT directory STREQUAL parent)
    set(directory "${parent}")
    list(APPEND nearby "${directory}/.venv/bin")
    cmake_path(GET directory PARENT_PATH parent)
  endwhile()
  list(PREPEND directories ${active} ${nearby})
  list(TRANSFORM directories APPEND /python3)
  set(${result} ${directories} PARENT_SCOPE)
endfunction()

# Sets `result` to the first likely Python that has torch, or else to the build's own.
function(choose_python result)
  set(candidates ${Python_EXECUTABLE})
  if(NOT "$ENV{TORCHCAIRN_TORCH_PYTHON}" STREQUAL "")
    set(candidates "$ENV{TORCHCAIRN_TORCH_PYTHON}")
  elseif(SKBUILD)
    pythons_around(others)
    list(APPEND candidates ${others})
  endif()
  set(${result} ${Python_EXECUTABLE} PARENT_SCOPE)
  foreach(python IN LISTS candidates)
    find_python_package(torch ${python} torch)
    if(torch)
      set(${result} ${python} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()
