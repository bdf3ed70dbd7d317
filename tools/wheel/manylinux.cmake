# Included after project() when the wheels are built. C++20 needs a newer C++ runtime than
# manylinux_2_28 promises. So the old shared one supplies all that it can, which includes all state
# that the process shares, and the few newer functions are linked in from the compiler's static one.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
  OUTPUT_VARIABLE static_runtime OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(runtime ${CMAKE_BINARY_DIR}/runtime)
file(CONFIGURE OUTPUT ${runtime}/libstdc++.so
  CONTENT "INPUT(\"${OLD_RUNTIME}/lib/libstdc++.so.6\" \"${static_runtime}\")\n")

# It comes before LibTorch, which exports some of those functions, though not in every build.
link_libraries(-L${runtime} -lstdc++)
add_compile_options(-ffunction-sections -fdata-sections)
add_link_options(LINKER:--exclude-libs,libstdc++.a,--gc-sections,--as-needed,--enable-new-dtags)

# conda's compiler puts its own directory on every search path, unless it is told to forget that.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -dumpspecs OUTPUT_VARIABLE specs)
file(WRITE ${runtime}/specs "${specs}")
add_link_options(-specs=${runtime}/specs)
