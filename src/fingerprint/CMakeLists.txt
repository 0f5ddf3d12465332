add_library(fd_fingerprint OBJECT
  combine.c dispatch.c dtype.c fingerprint.c keys.c layout.c pack.c portable.c repeats.c threads.c
  walk.c)
set_target_properties(fd_fingerprint PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Only these files get the wider instructions, so the library still loads on any CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(fd_fingerprint PRIVATE avx2.c avx512.c)
  target_compile_definitions(fd_fingerprint PRIVATE FD_X86_KERNELS)
  set_source_files_properties(avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(avx512.c avx512_dot.c PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")

  include(CheckCSourceCompiles)
  check_c_source_compiles("
    #include <immintrin.h>
    __attribute__((target(\"avx512bf16\")))
    __m512 dot(__m512 sums, __m512bh pairs) { return _mm512_dpbf16_ps(sums, pairs, pairs); }
    int main(void) { return __builtin_cpu_supports(\"avx512bf16\"); }" FD_COMPILER_HAS_AVX512_BF16)
  if(FD_COMPILER_HAS_AVX512_BF16)
    target_sources(fd_fingerprint PRIVATE avx512_dot.c)
    target_compile_definitions(fd_fingerprint PRIVATE FD_AVX512_DOT_KERNELS)
    set_property(SOURCE avx512_dot.c APPEND PROPERTY COMPILE_OPTIONS -mavx512vnni -mavx512bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(fd_fingerprint PRIVATE neon.c)
  target_compile_definitions(fd_fingerprint PRIVATE FD_NEON_KERNELS)
endif()
