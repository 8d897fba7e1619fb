cmake_minimum_required(VERSION 3.24)

file(STRINGS python/normfuse/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(normfuse VERSION ${version} LANGUAGES NONE)

option(NORMFUSE_OBJECTS "Compile the kernels ahead of time; without them, Python uses JIT Triton" ON)
option(NORMFUSE_NATIVE "Also compile the CUDA/HIP kernels: the collectives, and the norm for few rows" ON)
option(NORMFUSE_STATIC_LIBSTDCXX "Link the C++ library in, so that older systems can load the object" OFF)
option(NORMFUSE_NAMES_ONLY "Embed no machine code: an object for the tests' mock driver alone" OFF)
set(NORMFUSE_ARCHS "" CACHE STRING "GPU architectures, such as sm_90,gfx942; empty for this machine's")
if(NOT NORMFUSE_OBJECTS)
  return()
endif()

enable_language(CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
foreach(package tvm_ffi triton)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE ${package}_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# The spec's C++ is written as CMake configures, which a change to the spec has it do again.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB spec_sources CONFIGURE_DEPENDS python/normfuse/spec/*.py)
file(GLOB generator_sources CONFIGURE_DEPENDS python/normfuse/spec/rules/*.* tools/emit/*.py
     tools/generate.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${spec_sources} ${generator_sources})
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/generate.py ${generated}
                COMMAND_ERROR_IS_FATAL ANY)

file(GLOB kernel_sources CONFIGURE_DEPENDS python/normfuse/kernels/*.py csrc/*/*.cu csrc/source/*.h
     csrc/epilogue/*.h csrc/collective/*.h csrc/prefetch/*.h csrc/norm/parameters.h
     csrc/platform/device*.h csrc/platform/no_clusters.h)
set(device_headers include/normfuse/constants.h spec/jobs.h spec/expand.h spec/few_rows.h
                   spec/collectives.h)
list(TRANSFORM device_headers PREPEND ${generated}/)
add_custom_command(
  OUTPUT ${generated}/images.cc ${generated}/manifest.json
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/compile_kernels.py ${generated}
          --version ${PROJECT_VERSION} "--archs=${NORMFUSE_ARCHS}"
          $<$<NOT:$<BOOL:${NORMFUSE_NATIVE}>>:--no-native>
          $<$<BOOL:${NORMFUSE_NAMES_ONLY}>:--names-only>
  DEPENDS ${kernel_sources} ${spec_sources} ${device_headers}
          tools/compile_kernels.py tools/embed.py tools/native.py tools/toolchains.py
          tools/triton_images.py
  COMMAND_EXPAND_LISTS USES_TERMINAL VERBATIM)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS csrc/*.cc)
add_library(normfuse SHARED ${host_sources} ${generated}/spec/tables.cc ${generated}/images.cc)
# A call's checks span several files, and inlining across them saves host time.
include(CheckIPOSupported)
check_ipo_supported(RESULT has_ipo OUTPUT why_not)
set_property(TARGET normfuse PROPERTY INTERPROCEDURAL_OPTIMIZATION_RELEASE ${has_ipo})
set_source_files_properties(${generated}/images.cc PROPERTIES COMPILE_OPTIONS -fno-lto)
target_compile_features(normfuse PRIVATE cxx_std_17)
target_compile_options(normfuse PRIVATE -Wall -Wextra)
target_include_directories(normfuse PRIVATE csrc csrc/include ${generated} ${generated}/include)
target_include_directories(normfuse SYSTEM PRIVATE ${tvm_ffi_dir}/include
                           ${triton_dir}/backends/nvidia/include ${triton_dir}/backends/amd/include)
target_link_libraries(normfuse PRIVATE ${tvm_ffi_dir}/lib/libtvm_ffi.so ${CMAKE_DL_LIBS})
set_target_properties(normfuse PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
                                          INSTALL_RPATH "$ORIGIN;$ORIGIN/../../tvm_ffi/lib")
target_link_options(normfuse PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
if(NORMFUSE_STATIC_LIBSTDCXX)
  target_link_options(normfuse PRIVATE -static-libstdc++ LINKER:--gc-sections)
endif()

install(TARGETS normfuse LIBRARY DESTINATION lib)
install(FILES ${generated}/manifest.json DESTINATION lib RENAME normfuse.json)
install(DIRECTORY csrc/include/ ${generated}/include/ DESTINATION include)

include(CMakePackageConfigHelpers)
# A host that was written for any earlier release builds against this one.
write_basic_package_version_file(normfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/normfuse-config.cmake ${PROJECT_BINARY_DIR}/normfuse-config-version.cmake
        DESTINATION lib/cmake/normfuse)

# A wheel finds TVM-FFI beside it in site-packages. Any other install takes a copy, to stand alone.
if(NOT SKBUILD)
  install(FILES ${tvm_ffi_dir}/lib/libtvm_ffi.so DESTINATION lib)
  foreach(header dlpack/dlpack.h tvm/ffi/c_api.h tvm/ffi/extra/c_env_api.h)
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${tvm_ffi_dir}/include/${header} DESTINATION include/${folder})
  endforeach()
endif()
