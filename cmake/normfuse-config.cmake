# Defines the target normfuse::normfuse. It runs no Python, which TVM-FFI's own package would.
get_filename_component(_normfuse_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

# TVM-FFI lies in the same prefix after `cmake --install`, and beside it after `pip install`.
find_path(
  NORMFUSE_TVM_FFI_DIR lib/libtvm_ffi.so
  HINTS "${_normfuse_prefix}" "${_normfuse_prefix}/../tvm_ffi"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
  DOC "The folder that holds TVM-FFI's lib/ and include/")

if(NOT EXISTS "${NORMFUSE_TVM_FFI_DIR}/lib/libtvm_ffi.so")
  set(normfuse_FOUND FALSE)
  string(CONCAT normfuse_NOT_FOUND_MESSAGE
                "libtvm_ffi.so is not beside ${_normfuse_prefix}. Install apache-tvm-ffi there, or "
                "set NORMFUSE_TVM_FFI_DIR to the folder that holds its lib/ and include/.")
elseif(NOT TARGET normfuse::normfuse)
  add_library(normfuse::tvm_ffi SHARED IMPORTED)
  set_target_properties(
    normfuse::tvm_ffi
    PROPERTIES IMPORTED_LOCATION "${NORMFUSE_TVM_FFI_DIR}/lib/libtvm_ffi.so"
               IMPORTED_SONAME libtvm_ffi.so
               INTERFACE_INCLUDE_DIRECTORIES "${NORMFUSE_TVM_FFI_DIR}/include")
  add_library(normfuse::normfuse SHARED IMPORTED)
  set_target_properties(
    normfuse::normfuse
    PROPERTIES IMPORTED_LOCATION "${_normfuse_prefix}/lib/libnormfuse.so"
               IMPORTED_SONAME libnormfuse.so
               INTERFACE_INCLUDE_DIRECTORIES "${_normfuse_prefix}/include"
               INTERFACE_COMPILE_FEATURES cxx_std_17
               INTERFACE_LINK_LIBRARIES normfuse::tvm_ffi)
endif()
unset(_normfuse_prefix)
