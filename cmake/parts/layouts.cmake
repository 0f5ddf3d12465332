file(GLOB layouts_sources CONFIGURE_DEPENDS src/layouts/*.c)
target_sources(fd_core PRIVATE ${layouts_sources})
