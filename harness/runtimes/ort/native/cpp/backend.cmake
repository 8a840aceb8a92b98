# Takes -DORT_INCLUDE=<folder of onnxruntime_cxx_api.h>. The library is loaded at run time.
target_sources(
  backend PRIVATE "${BACKEND}/ort.cpp" "${BACKEND}/ort_library.cpp" "${BACKEND}/ort_values.cpp")
target_include_directories(backend SYSTEM PRIVATE "${ORT_INCLUDE}")
target_compile_definitions(backend PRIVATE ORT_API_MANUAL_INIT)
