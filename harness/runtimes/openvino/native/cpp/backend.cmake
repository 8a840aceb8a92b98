# Takes -DOpenVINO_DIR=<folder of OpenVINOConfig.cmake>.
find_package(OpenVINO REQUIRED COMPONENTS Runtime)
target_sources(backend PRIVATE "${BACKEND}/openvino.cpp")
target_link_libraries(backend PRIVATE openvino::runtime)
# Releases differ in their std::string ABI, and every part must agree with the library.
target_compile_definitions(
  common PUBLIC $<TARGET_PROPERTY:openvino::runtime,INTERFACE_COMPILE_DEFINITIONS>)
