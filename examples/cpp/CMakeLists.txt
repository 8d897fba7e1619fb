cmake_minimum_required(VERSION 3.20)
project(normfuse_example LANGUAGES CXX)

find_package(normfuse 0.1 REQUIRED)

# The example has no kernels of its own, so it needs no nvcc: only the runtime, for memory, streams
# and graphs. find_package(CUDAToolkit) would refuse the toolkit that pip installs.
set(toolkits ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} /usr/local/cuda)
find_path(cuda_headers cuda_runtime_api.h HINTS ${toolkits} PATH_SUFFIXES include REQUIRED)
find_library(cudart cudart_static HINTS ${toolkits} PATH_SUFFIXES lib64 lib REQUIRED)
find_package(Threads REQUIRED)

add_executable(example main.cc)
target_include_directories(example SYSTEM PRIVATE ${cuda_headers})
target_link_libraries(example PRIVATE normfuse::normfuse ${cudart} Threads::Threads ${CMAKE_DL_LIBS} rt)
