# The Python package: its sources, with the command in bin/, the library in lib/ and the headers
# that the hook is compiled against in include/.

set(package_source ${PROJECT_SOURCE_DIR}/python/firstdiff)
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${package_source} ${package_source}/*)
list(FILTER package_files EXCLUDE REGEX "(^|/)(__pycache__/|\\.)")
file(GLOB public_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} include/firstdiff/*.h)

# Links rather than copies, so that an edit needs no rebuild. One for each file, so that `..` from
# a folder of the package stays in the build tree.
function(link_files source_folder)
  foreach(file ${ARGN})
    get_filename_component(folder ${package_folder}/${file} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    file(CREATE_LINK ${source_folder}/${file} ${package_folder}/${file} SYMBOLIC)
  endforeach()
endfunction()

file(GLOB_RECURSE earlier_links ${package_folder}/*)
foreach(link ${earlier_links})
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
link_files(${package_source} ${package_files})
link_files(${PROJECT_SOURCE_DIR} ${public_headers})
file(CREATE_LINK python/firstdiff/bin/firstdiff ${PROJECT_BINARY_DIR}/firstdiff SYMBOLIC)

function(install_package destination)
  foreach(file ${package_files})
    get_filename_component(folder ${file} DIRECTORY)
    install(FILES ${package_source}/${file} DESTINATION ${destination}/${folder})
  endforeach()
  install(FILES ${public_headers} DESTINATION ${destination}/include/firstdiff)
  install(TARGETS firstdiff_command RUNTIME DESTINATION ${destination}/bin)
  install(TARGETS firstdiff_shared LIBRARY DESTINATION ${destination}/lib)
endfunction()
