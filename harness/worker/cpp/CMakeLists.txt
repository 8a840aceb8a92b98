# The C++ worker. One build serves one runtime: -DRUNTIME=<its name> -DBACKEND=<its native/cpp>
cmake_minimum_required(VERSION 3.18)
project(harness_host LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

if(MSVC)
  add_compile_options(/W4 /WX /permissive- /utf-8 /external:W0)
else()
  add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()

find_package(Threads REQUIRED)

add_library(common STATIC failures.cpp job.cpp json.cpp system.cpp tensors.cpp)
target_link_libraries(common PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# A module, so that loading the runtime is timed as the import phase, as it is in Python.
add_library(backend MODULE)
set_target_properties(backend PROPERTIES PREFIX "")
target_link_libraries(backend PRIVATE common)

target_include_directories(backend PRIVATE .)
include("${BACKEND}/backend.cmake")

add_executable(host channel.cpp loop.cpp main.cpp closed_loop.cpp)
target_link_libraries(host PRIVATE common)
target_compile_definitions(
  host PRIVATE BACKEND_FILE="$<TARGET_FILE_NAME:backend>" BACKEND_RUNTIME="${RUNTIME}")
if(MINGW)
  target_link_options(host PRIVATE -municode)
endif()

install(TARGETS host backend DESTINATION .)
