cmake_minimum_required(VERSION 3.18...3.31)
project(echoic LANGUAGES CXX)

option(ECHOIC_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ECHOIC_CHECK "Build, instead of the Python module, a program that compares the sets" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets avx2 avx512 avx512_vnni avx512_bf16)
  include(CheckCXXSourceCompiles)  # Assemblers from before 2021 lack AVX-VNNI.
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    list(APPEND sets avx_vnni)
    add_compile_definitions(ECHOIC_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND sets neon)
endif()
list(TRANSFORM sets REPLACE "(.+)" "kernels/sets/\\1.cpp")

add_library(kernels STATIC ${sets}
  kernels/runtime/adapter.cpp
  kernels/runtime/batch_rules.cpp
  kernels/runtime/blocks.cpp
  kernels/runtime/device.cpp
  kernels/runtime/dispatch.cpp
  kernels/runtime/platform.cpp
  kernels/runtime/pool.cpp
  kernels/runtime/probe.cpp
  kernels/runtime/program.cpp
  kernels/runtime/recurrent_ops.cpp
  kernels/runtime/row_ops.cpp
  kernels/runtime/scalar_math.cpp
  kernels/runtime/signal_ops.cpp
  kernels/runtime/spectrum.cpp)
target_include_directories(kernels PUBLIC kernels)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Exact outputs rest on the compiler neither fusing nor reordering arithmetic.
set(exact -O2 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi)
target_compile_options(kernels PRIVATE ${exact})
if(ECHOIC_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(kernels PRIVATE -O1 -g1 -w PUBLIC ${sanitizers})
  target_compile_definitions(kernels PRIVATE ECHOIC_QUICK_BUILD)
  target_link_options(kernels PUBLIC ${sanitizers})
endif()

if(ECHOIC_CHECK)
  add_executable(check_sets kernels/check/main.cpp kernels/check/wide.cpp)
  target_compile_options(check_sets PRIVATE ${exact})
  target_compile_definitions(check_sets PRIVATE ECHOIC_QUICK_BUILD)
  target_link_libraries(check_sets PRIVATE kernels)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native STABLE_ABI NOSTRIP kernels/bindings.cpp)
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION echoic/backends/cpu)
