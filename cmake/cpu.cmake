# The CPU back end. A file named *.isa.cpp is compiled once per instruction set, with HW_ISA naming the set.
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(HEADWATER_ISAS baseline)
set(HEADWATER_X86 OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(HEADWATER_X86 ON)
  list(APPEND HEADWATER_ISAS avx2 avx512)
endif()

set(HEADWATER_FLAGS_baseline "")
set(HEADWATER_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(HEADWATER_FLAGS_avx512 ${HEADWATER_FLAGS_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)

function(headwater_add_isa_sources target)
  if(NOT ARGN)
    return()
  endif()
  foreach(isa IN LISTS HEADWATER_ISAS)
    add_library(${target}_${isa} OBJECT ${ARGN})
    headwater_configure(${target}_${isa})
    target_compile_definitions(${target}_${isa} PRIVATE HW_ISA=${isa})
    # Strict ISO mode would otherwise keep a * b + c from becoming one instruction.
    target_compile_options(${target}_${isa} PRIVATE ${HEADWATER_FLAGS_${isa}} -ffp-contract=fast)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()
