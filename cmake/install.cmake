# What a C user gets: the command, both libraries, the headers, and two ways to find them.

include(CMakePackageConfigHelpers)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/firstdiff)

install(TARGETS firstdiff_command)
install(TARGETS firstdiff_shared firstdiff_static EXPORT firstdiff-targets)
install(FILES ${public_headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/firstdiff)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

install(EXPORT firstdiff-targets NAMESPACE firstdiff:: DESTINATION ${config_folder})
write_basic_package_version_file(firstdiff-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/firstdiff-config.cmake ${PROJECT_BINARY_DIR}/firstdiff-config-version.cmake
        DESTINATION ${config_folder})

# Paths relative to the .pc file, so that `cmake --install --prefix` and a moved prefix both work.
file(RELATIVE_PATH headers_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/firstdiff.pc.in firstdiff.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/firstdiff.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
