# The GPU path needs nothing of CUDA's to build: the kernel is kept as source, and the driver and
# NVRTC are loaded at run time.

file(GLOB gpu_sources CONFIGURE_DEPENDS src/gpu/*.c)
target_sources(fd_core PRIVATE ${gpu_sources})
embed(fd_gpu_kernel_source src/gpu/kernel.cu)
embed(fd_gpu_job_source src/gpu/job.h)
embed(fd_gpu_numbers_source src/gpu/numbers.cuh)
link_libraries(${CMAKE_DL_LIBS})

if(FIRSTDIFF_TESTS)
  file(GLOB double_sources CONFIGURE_DEPENDS tests/gpu/double/*.c)
  add_library(cuda_double SHARED ${double_sources})
  target_link_libraries(cuda_double PRIVATE Threads::Threads m)
  set_target_properties(cuda_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY tests
                                               C_VISIBILITY_PRESET default)

  # Each program runs against that test double of the driver, whether or not there is a GPU.
  enable_testing()
  file(GLOB gpu_tests CONFIGURE_DEPENDS tests/gpu/test_*.c)
  foreach(source ${gpu_tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE firstdiff_static cuda_double)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endif()
