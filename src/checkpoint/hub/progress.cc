#include "checkpoint/hub/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/log.h"

namespace katydid {
namespace {

using std::chrono_literals::operator""ms;

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, uint64_t done, uint64_t total, bool shown, std::string unit)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      done_(static_cast<int64_t>(done)),
      total_(static_cast<int64_t>(total)),
      shown_(shown),
      terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (!shown_ || (transferred_ == 0 && last_shown_ == start_)) return;
  show();
  if (terminal_) std::fputc('\n', stderr);
}

void Progress::advance(int64_t count) {
  const std::scoped_lock lock(mutex_);
  done_ += count;
  transferred_ += std::max<int64_t>(count, 0);
  if (shown_ && Clock::now() - last_shown_ >= (terminal_ ? 100ms : 5000ms)) show();
}

void Progress::show() {
  last_shown_ = Clock::now();
  const int64_t total = std::max({total_, done_, int64_t{1}});  // a server need not give sizes
  const double seconds = std::max(std::chrono::duration<double>(last_shown_ - start_).count(), 1e-3);
  const double rate = static_cast<double>(transferred_) / seconds;
  std::string text = unit_.empty() ? formatted("{}% of {}, {}/s", 100 * done_ / total, formatted_bytes(total),
                                               formatted_bytes(static_cast<size_t>(rate)))
                                   : formatted("{}/{} {}, {:.1f}/s", done_, total, unit_, rate);
  if (done_ < total && transferred_ > 0) {
    const auto left = static_cast<int64_t>(static_cast<double>(total - done_) / rate);
    text += formatted(", {}:{:02} left", left / 60, left % 60);
  }
  if (!terminal_) {
    log_message(LogLevel::kInfo, "{}: {}", label_, text);
    return;
  }
  constexpr int kTextColumns = 52;
  const int64_t width = std::clamp(terminal_columns() - kTextColumns, 1, 50);
  const std::string bar(width * done_ / total, '#');
  std::fputs(formatted("\r[{:<{}}] {}\x1B[K", bar, width, text).c_str(), stderr);
}

}  // namespace katydid
