#include "farcall/core/error.h"

#include <cerrno>
#include <system_error>

namespace farcall::detail {

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorKind::kFailed, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorKind::kFailed, error.what()};
  } catch (...) {
    return {ErrorKind::kFailed, "an exception that is not a std::exception"};
  }
}

Error errno_error(const std::string& tried, ErrorKind kind) {
  const int code = errno;
  return {kind, tried + ": " + std::generic_category().message(code)};
}

}  // namespace farcall::detail
