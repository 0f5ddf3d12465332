# Writes the traces of bench/analysis.py. It reads a run, and so needs the library's hidden parts.

if(EXISTS ${PROJECT_SOURCE_DIR}/bench/replay.c)
  add_executable(bench_replay EXCLUDE_FROM_ALL bench/replay.c)
  target_link_libraries(bench_replay PRIVATE firstdiff_static)
endif()
