# The CPU back end. A file named *.isa.cpp is compiled once per instruction set, with HW_ISA naming the set.
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(HEADWATER_ISAS baseline)
set(HEADWATER_X86 OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(HEADWATER_X86 ON)
  list(APPEND HEADWATER_ISAS avx2 avx512)

  # Two more sets multiply in bf16, if the toolchain knows them. Only attention and what it calls are built for those.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[
    #include <sys/syscall.h>
    int main() { asm("tilerelease"); return __builtin_cpu_supports("avx512bf16") + SYS_arch_prctl; }
  ]] HEADWATER_BF16)
endif()
if(HEADWATER_BF16)
  set(HEADWATER_BF16_ISAS avx512_bf16 amx)
endif()
set(HEADWATER_BF16_SOURCES "(^|/)(copy|operand|product|attention/cpu/(scorer|forward|backward|probabilities))\\.isa")

set(HEADWATER_FLAGS_baseline "")
set(HEADWATER_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(HEADWATER_FLAGS_avx512 ${HEADWATER_FLAGS_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
set(HEADWATER_FLAGS_avx512_bf16 ${HEADWATER_FLAGS_avx512} -mavx512bf16)
set(HEADWATER_FLAGS_amx ${HEADWATER_FLAGS_avx512_bf16} -DHW_AMX)

function(headwater_add_isa_sources target)
  foreach(isa IN LISTS HEADWATER_ISAS HEADWATER_BF16_ISAS)
    set(sources ${ARGN})
    if(isa IN_LIST HEADWATER_BF16_ISAS)
      list(FILTER sources INCLUDE REGEX "${HEADWATER_BF16_SOURCES}")
    endif()
    if(NOT sources)
      continue()
    endif()
    add_library(${target}_${isa} OBJECT ${sources})
    headwater_configure(${target}_${isa})
    target_compile_definitions(${target}_${isa} PRIVATE HW_ISA=${isa})
    # Strict ISO mode would otherwise keep a * b + c from becoming one instruction.
    target_compile_options(${target}_${isa} PRIVATE ${HEADWATER_FLAGS_${isa}} -ffp-contract=fast)
    # Parsing these would be half of the time.
    target_precompile_headers(${target}_${isa} PRIVATE <array> <optional> <string> <utility>)
    if(NOT isa STREQUAL "baseline")
      target_precompile_headers(${target}_${isa} PRIVATE <immintrin.h>)
    endif()
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()
