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

Progress::Progress(std::string label, uint64_t done, uint64_t total, bool shown)
    : label_(std::move(label)),
      done_(static_cast<int64_t>(done)),
      total_(static_cast<int64_t>(total)),
      shown_(shown),
      terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (!shown_ || transferred_ == 0) return;
  show();
  if (terminal_) std::fputc('\n', stderr);
}

void Progress::advance(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  done_ += bytes;
  transferred_ += std::max<int64_t>(bytes, 0);
  if (shown_ && Clock::now() - last_shown_ >= (terminal_ ? 100ms : 5000ms)) show();
}

void Progress::show() {
  last_shown_ = Clock::now();
  const int64_t total = std::max({total_, done_, int64_t{1}});  // a server need not give sizes
  const double seconds = std::max(std::chrono::duration<double>(last_shown_ - start_).count(), 1e-3);
  const int64_t rate =
      std::max<int64_t>(static_cast<int64_t>(static_cast<double>(transferred_) / seconds), 1);
  const int64_t left = (total - done_) / rate;
  std::string text =
      formatted("{}% of {}, {}/s", 100 * done_ / total, formatted_bytes(total), formatted_bytes(rate));
  if (done_ < total) text += formatted(", {}:{:02} left", left / 60, left % 60);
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
