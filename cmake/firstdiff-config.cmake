# Gives firstdiff::firstdiff, the shared library, and firstdiff::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(ZLIB)
include(${CMAKE_CURRENT_LIST_DIR}/firstdiff-targets.cmake)
