cmake_minimum_required(VERSION 3.18...3.31)
project(echoic LANGUAGES CXX)

option(ECHOIC_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets avx2 avx512)
endif()
list(TRANSFORM sets REPLACE "(.+)" "kernels/sets/\\1.cpp")

add_library(kernels STATIC ${sets}
  kernels/runtime/device.cpp
  kernels/runtime/dispatch.cpp
  kernels/runtime/platform.cpp
  kernels/runtime/pool.cpp
  kernels/runtime/probe.cpp
  kernels/runtime/program.cpp
  kernels/runtime/scalar_math.cpp)
target_include_directories(kernels PUBLIC kernels)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Exact outputs rest on the compiler neither fusing nor reordering arithmetic.
target_compile_options(kernels PRIVATE
  -O2 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi)
if(ECHOIC_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(kernels PRIVATE -O1 -g1 PUBLIC ${sanitizers})
  target_compile_definitions(kernels PRIVATE ECHOIC_SANITIZE)
  target_link_options(kernels PUBLIC ${sanitizers})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOSTRIP kernels/bindings.cpp)
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION echoic/backends/cpu)
