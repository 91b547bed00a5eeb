cmake_minimum_required(VERSION 3.20)
project(kvrelay LANGUAGES CXX)

option(KVRELAY_TESTING "Add AddressSanitizer, and software models of AVX-512 and AMX" OFF)
set(KVRELAY_TESTED_BUILDS "" CACHE STRING "With KVRELAY_TESTING, compile only these. Empty is all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CSRC engine/backends/cpu/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(KVRELAY_TESTING)
  add_compile_definitions(KVRELAY_TESTING)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=address)
endif()

nanobind_add_module(_native NOMINSIZE NOSTRIP
  ${CSRC}/builds.cpp ${CSRC}/graph.cpp ${CSRC}/graph_recurrent.cpp
  ${CSRC}/module.cpp ${CSRC}/pool.cpp ${CSRC}/workspace.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu)

# Each build names its own instructions, whatever the compiler or CXXFLAGS would assume.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(X86_BASELINE -march=x86-64)
endif()

# Compiles the kernels once more. Arguments after `tiles` are compiler flags.
function(add_kernels name lanes bf16 tiles)
  if(KVRELAY_TESTING AND KVRELAY_TESTED_BUILDS AND NOT name IN_LIST KVRELAY_TESTED_BUILDS)
    return()
  endif()
  add_library(${name} OBJECT ${CSRC}/kernels/build.cpp)
  target_compile_definitions(${name} PRIVATE
    KVRELAY_BUILD=${name} KVRELAY_TABLE=${name}_kernels
    KVRELAY_LANES=${lanes} KVRELAY_BF16=${bf16} KVRELAY_TILES=${tiles})
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
    ${X86_BASELINE} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Narrowest first. Where builds share an inline function the linker keeps the first copy, which
# every later build's CPU can run. AVX-VNNI's instructions occur only in that build's own functions.
add_kernels(portable 4 0 0)
if(X86_BASELINE)
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 8 0 0 ${AVX2})
  # Some systems pair a compiler that knows AVX-VNNI with an assembler that does not.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles(
    [[int main() { asm("%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" :::); }]] ASSEMBLES_AVX_VNNI)
  if(ASSEMBLES_AVX_VNNI)
    add_kernels(avx_vnni 8 0 0 ${AVX2} -mavxvnni)
    target_compile_definitions(_native PRIVATE KVRELAY_AVX_VNNI)
  endif()
  add_kernels(avx512 16 0 0 ${AVX512})
  add_kernels(avx512_vnni 16 0 0 ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 16 1 0 ${AVX512} -mavx512vnni -mavx512bf16)
  add_kernels(amx 16 1 1 ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
endif()
if(KVRELAY_TESTING)
  # The software models use plain AVX-512 if the CPU has it. Without it the compiler cuts each
  # vector of 16 lanes into four, which is slow both to compile and to run.
  if(avx512 IN_LIST KVRELAY_TESTED_BUILDS)
    set(MODEL_FLAGS ${AVX512})
  endif()
  add_kernels(avx512_bf16_model 16 1 0 ${MODEL_FLAGS})
  add_kernels(amx_model 16 1 1 ${MODEL_FLAGS})
endif()
