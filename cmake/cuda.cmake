# The CUDA back end. A file named *.sm90.cu is for Hopper alone; every other .cu file runs on Ampere and later.
set(HEADWATER_HAS_CUDA OFF)

if(NOT HEADWATER_CUDA)
  message(STATUS "headwater: CPU-only build, because HEADWATER_CUDA is off")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(HEADWATER_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT HEADWATER_NVCC)
    message(NOTICE "headwater: CPU-only build, because there is no nvcc on PATH or in /usr/local/cuda")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${HEADWATER_NVCC} CACHE FILEPATH "The CUDA compiler")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)     # chosen per file, below
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # linked by name, so that users of the library need not enable CUDA
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(HEADWATER_HAS_CUDA ON)
message(STATUS "headwater: building for the CPU and CUDA ${CMAKE_CUDA_COMPILER_VERSION}")

# CMake 3.25.1 does not know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(HEADWATER_NVCC_FLAGS --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(HEADWATER_PTXAS_VERBOSE)
  list(APPEND HEADWATER_NVCC_FLAGS -Xptxas=-v)
endif()

# With PTX alone, any GPU runs what one newer than Hopper would. CUDA_FORCE_PTX_JIT=1 would break PyTorch's kernels.
set(HEADWATER_PORTABLE_CODE -gencode=arch=compute_80,code=compute_80)
if(HEADWATER_PORTABLE_PTX)
  set_property(SOURCE src/cuda/launch.cpp PROPERTY COMPILE_DEFINITIONS HW_PORTABLE_PTX)
else()
  list(APPEND HEADWATER_PORTABLE_CODE -gencode=arch=compute_80,code=sm_80)
endif()

# Hopper's code comes from Ampere's PTX too, which saves a file nearly a third of its time. These files have PTX
# of their own: the chunked delta kernels gain up to 15% from it, and the others overlap their launches.
set(HEADWATER_OWN_HOPPER_PTX "/chunked/|/decode/|/merge\\.cu$|/step\\.cu$|/timelines\\.cu$|/verdicts\\.cu$|/precise/")

function(headwater_code_for source result)
  if(source MATCHES "\\.sm90\\.cu$")
    set(${result} -gencode=arch=compute_90a,code=sm_90a PARENT_SCOPE)
  elseif(HEADWATER_PORTABLE_PTX)
    set(${result} ${HEADWATER_PORTABLE_CODE} PARENT_SCOPE)
  elseif(source MATCHES "${HEADWATER_OWN_HOPPER_PTX}|(^|/)tests/")
    set(${result} ${HEADWATER_PORTABLE_CODE} -gencode=arch=compute_90,code=sm_90 PARENT_SCOPE)
  else()
    set(${result} ${HEADWATER_PORTABLE_CODE} -gencode=arch=compute_80,code=sm_90 PARENT_SCOPE)
  endif()
endfunction()

# The static runtime looks for the driver at its first call, so the library loads on a machine without one.
function(headwater_use_cuda target)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  foreach(source IN LISTS sources)
    headwater_code_for(${source} code)
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${code})
  endforeach()
endfunction()
