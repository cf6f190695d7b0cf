#include "farcall/core/log.h"

#include <glog/logging.h>

#include <mutex>

namespace farcall::detail {
namespace {

// Done at the first message and no sooner, so that a program which sets up glog itself comes first.
void write(google::LogSeverity severity, std::string_view text, const char* file, int line) {
  static std::once_flag once;
  std::call_once(once, [] {
    if (google::IsGoogleLoggingInitialized()) return;
    FLAGS_logtostderr = true;
    google::InitGoogleLogging("farcall");
  });
  google::LogMessage(file, line, severity).stream() << "farcall: " << text;
}

}  // namespace

void log_warning(std::string_view text, const char* file, int line) {
  write(google::GLOG_WARNING, text, file, line);
}

void log_debug(std::string_view text, const char* file, int line) {
  if (VLOG_IS_ON(1)) write(google::GLOG_INFO, text, file, line);
}

}  // namespace farcall::detail
