# `make fuzz` builds these with clang, together with FIRSTDIFF_SANITIZE.

option(FIRSTDIFF_FUZZ "Build the libFuzzer programs" OFF)
if(FIRSTDIFF_FUZZ)
  target_compile_options(fd_core PRIVATE -fsanitize=fuzzer-no-link)
  foreach(name fuzz_json fuzz_evidence fuzz_trace)
    add_executable(${name} tests/fuzz/${name}.c)
    target_link_libraries(${name} PRIVATE firstdiff_static)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
