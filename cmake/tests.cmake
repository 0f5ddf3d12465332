# Each test_*.c under tests/unit is a program. They link statically, to reach the library's hidden parts.

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/unit/test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE firstdiff_static)
  target_compile_definitions(${name} PRIVATE FD_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
