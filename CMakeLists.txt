cmake_minimum_required(VERSION 3.21)

file(STRINGS include/firstdiff/firstdiff.h version_line REGEX "^#define FD_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(firstdiff VERSION ${version} LANGUAGES C
        DESCRIPTION "Says where and why two PyTorch training runs differ")

option(FIRSTDIFF_WERROR "Treat warnings as errors" OFF)
option(FIRSTDIFF_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FIRSTDIFF_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(FIRSTDIFF_TESTS "Build the C tests and the example" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release or RelWithDebInfo" FORCE)
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "zlib's headers are missing: install zlib1g-dev (Debian, Ubuntu), "
                      "zlib-devel (Fedora, RHEL) or zlib (conda), or set ZLIB_ROOT")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow)
include_directories(src include)
if(FIRSTDIFF_TESTS OR FIRSTDIFF_FUZZ)
  include_directories(tests)
endif()
if(FIRSTDIFF_WERROR)
  add_compile_options(-Werror)
endif()
if(FIRSTDIFF_SANITIZE OR FIRSTDIFF_SANITIZE_THREADS)
  add_compile_definitions(FD_ASSERTS)
endif()
if(FIRSTDIFF_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
elseif(FIRSTDIFF_SANITIZE_THREADS)
  add_compile_options(-g -fsanitize=thread)
  add_link_options(-fsanitize=thread)
endif()

add_subdirectory(src/fingerprint)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|fingerprint|gpu)/[^/]*$")
add_library(fd_core OBJECT ${library_sources})
target_link_libraries(fd_core PRIVATE ZLIB::ZLIB Threads::Threads)

# Parts that need more than their sources compiled: embedded files, fuzzers, test doubles.
include(cmake/embed.cmake)
file(GLOB parts CONFIGURE_DEPENDS cmake/parts/*.cmake)
foreach(part ${parts})
  include(${part})
endforeach()

# The build tree holds a working Python package, laid out as the wheel is.
set(package_folder ${PROJECT_BINARY_DIR}/python/firstdiff)

set(library_objects $<TARGET_OBJECTS:fd_core> $<TARGET_OBJECTS:fd_fingerprint>)
add_library(firstdiff_shared SHARED ${library_objects})
add_library(firstdiff_static STATIC ${library_objects})
foreach(library firstdiff_shared firstdiff_static)
  target_link_libraries(${library} PRIVATE ZLIB::ZLIB Threads::Threads m)
  target_include_directories(${library} INTERFACE
                             $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME firstdiff)
endforeach()
set_target_properties(firstdiff_shared PROPERTIES
                      EXPORT_NAME firstdiff LIBRARY_OUTPUT_DIRECTORY ${package_folder}/lib)
set_target_properties(firstdiff_static PROPERTIES EXPORT_NAME static)

set(installed_package ${CMAKE_INSTALL_DATADIR}/firstdiff/python/firstdiff)
file(RELATIVE_PATH package_from_command ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_DATADIR}/firstdiff/python/firstdiff)

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(firstdiff_command ${command_sources})
target_link_libraries(firstdiff_command PRIVATE firstdiff_static)
target_compile_definitions(firstdiff_command PRIVATE
                           FD_PACKAGE_FROM_COMMAND="${package_from_command}")
set_target_properties(firstdiff_command PROPERTIES
                      OUTPUT_NAME firstdiff RUNTIME_OUTPUT_DIRECTORY ${package_folder}/bin)

include(cmake/package.cmake)
if(SKBUILD)
  install_package(firstdiff)
else()
  install_package(${installed_package})
  include(cmake/install.cmake)
endif()

if(FIRSTDIFF_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
