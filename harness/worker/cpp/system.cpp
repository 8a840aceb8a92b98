#include "system.hpp"

#include <cstdlib>
#include <fstream>
#include <system_error>

#include "failures.hpp"

#if defined(_WIN32)
#include <windows.h>
// Needs windows.h first.
#include <psapi.h>
#else
#include <dlfcn.h>
#endif

#if defined(__APPLE__)
#include <mach/mach.h>
#endif

namespace harness {

#if defined(_WIN32)

Resident resident() {
  PROCESS_MEMORY_COUNTERS counters{};
  K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return {counters.WorkingSetSize, counters.PeakWorkingSetSize};
}

#elif defined(__APPLE__)

Resident resident() {
  mach_task_basic_info info{};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return {info.resident_size, info.resident_size_max};
}

#else

Resident resident() {  // ru_maxrss would include the parent's peak
  Resident bytes;
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.rfind("VmRSS:", 0) == 0) bytes.now = std::stoull(line.substr(6)) * 1024;
    if (line.rfind("VmHWM:", 0) == 0) bytes.peak = std::stoull(line.substr(6)) * 1024;
  }
  return bytes;
}

#endif

#if defined(_WIN32)

std::optional<std::filesystem::path> path_from_environment(const std::string& variable) {
  if (const wchar_t* value = _wgetenv(std::filesystem::path(variable).c_str())) return value;
  return std::nullopt;
}

Library::Library(const std::filesystem::path& file)
    : handle_(LoadLibraryExW(std::filesystem::path(file).make_preferred().c_str(), nullptr,
                             file.is_absolute() ? LOAD_WITH_ALTERED_SEARCH_PATH : 0)) {
  if (handle_) return;
  const auto cause = std::system_category().message(static_cast<int>(GetLastError()));
  throw unavailable(file.filename().u8string() + " cannot be loaded: " + one_line(cause));
}

Library::Symbol Library::symbol(const char* name) const {
  const auto address = GetProcAddress(static_cast<HMODULE>(handle_), name);
  if (!address) throw unavailable(std::string("the library has no function ") + name);
  return reinterpret_cast<Symbol>(address);
}

#else

std::optional<std::filesystem::path> path_from_environment(const std::string& variable) {
  if (const char* value = std::getenv(variable.c_str())) return value;
  return std::nullopt;
}

Library::Library(const std::filesystem::path& file) : handle_(dlopen(file.c_str(), RTLD_NOW)) {
  if (!handle_) throw unavailable(file.filename().string() + " cannot be loaded: " + dlerror());
}

Library::Symbol Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) throw unavailable(std::string("the library has no function ") + name);
  return reinterpret_cast<Symbol>(address);
}

#endif

}  // namespace harness
