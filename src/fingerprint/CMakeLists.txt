add_library(fd_fingerprint OBJECT
  combine.c dispatch.c dtype.c fingerprint.c keys.c layout.c portable.c walk.c)
set_target_properties(fd_fingerprint PROPERTIES POSITION_INDEPENDENT_CODE ON)
