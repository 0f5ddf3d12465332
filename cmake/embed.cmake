# embed(NAME FILE) compiles a file into the library, as `const unsigned char NAME[]`. A zero follows
# its bytes. So the command needs nothing beside it, wherever it is copied.

function(embed name file)
  set(source ${PROJECT_SOURCE_DIR}/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  file(CONFIGURE OUTPUT embedded/${name}.c CONTENT "const unsigned char ${name}[] = {${bytes}0};\n")
  target_sources(fd_core PRIVATE ${PROJECT_BINARY_DIR}/embedded/${name}.c)
endfunction()
