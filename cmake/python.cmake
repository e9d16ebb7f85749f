# The library that the Python package loads. It uses tvm-ffi's C ABI, and neither Python's nor PyTorch's.
if(Python_EXECUTABLE)
  cmake_path(ABSOLUTE_PATH Python_EXECUTABLE BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Importing tvm_ffi would import PyTorch too, if it is installed, which takes seconds.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${tvm_ffi_dir}/lib/libtvm_ffi.so")
  message(FATAL_ERROR "headwater: HEADWATER_PYTHON needs apache-tvm-ffi installed for ${Python_EXECUTABLE}")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
add_library(headwater_ffi MODULE ${binding_sources})
headwater_configure(headwater_ffi)
target_include_directories(headwater_ffi SYSTEM PRIVATE ${tvm_ffi_dir}/include)
target_link_libraries(headwater_ffi PRIVATE headwater ${tvm_ffi_dir}/lib/libtvm_ffi.so)
# Our CUDA runtime must stay apart from PyTorch's.
target_link_options(headwater_ffi PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
# The package imports tvm_ffi first, which loads libtvm_ffi.so, so the library needs no search path.
set_target_properties(headwater_ffi PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD)
  install(TARGETS headwater_ffi LIBRARY DESTINATION headwater)
else()
  set(HEADWATER_PYTHON_OUTPUT_DIR ${PROJECT_SOURCE_DIR}/python/headwater CACHE PATH
      "Where the Python package's library goes; if not the default, load it by setting HEADWATER_LIBRARY")
  set_target_properties(headwater_ffi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${HEADWATER_PYTHON_OUTPUT_DIR})
endif()
