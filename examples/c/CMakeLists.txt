cmake_minimum_required(VERSION 3.25)
project(examples LANGUAGES C)

find_package(ssmrt 0.1 REQUIRED)
foreach(name complete filter_audio)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE ssmrt::ssmrt)
endforeach()
