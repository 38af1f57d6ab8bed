cmake_minimum_required(VERSION 3.18)
project(deep_ep_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_native NO_EXTRAS
  csrc/host/arena.cpp csrc/host/driver.cpp csrc/host/dump_writer.cpp csrc/host/endpoint.cpp
  csrc/host/memory.cpp csrc/host/module.cpp csrc/host/order.cpp csrc/host/prepared.cpp csrc/host/prepared_module.cpp
  csrc/host/queue.cpp csrc/host/constants.cpp csrc/host/decode.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native DESTINATION deep_ep_fast/cuda)
# The kernels ship as source and are compiled for the GPU that is present.
install(FILES csrc/protocol.h csrc/rdma.h csrc/elastic.h csrc/balance.h DESTINATION deep_ep_fast/cuda/csrc)
install(DIRECTORY csrc/kernels DESTINATION deep_ep_fast/cuda/csrc)
