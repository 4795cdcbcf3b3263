// xgrammar has no limits and cannot be interrupted, but it allocates all the time. So the build points its
// calls of operator new here, where they can be made to throw.

#include "text/grammar/supervision.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <exception>
#include <system_error>

#include "base/error.h"

namespace katydid {
namespace {

constexpr size_t kMaxMemoryBytes = size_t{2} << 30;
// The limits are looked at after about this much allocation, in which each call counts as at least the
// second.
constexpr size_t kBytesBetweenChecks = size_t{1} << 20;
constexpr size_t kBytesPerCall = 1024;
// Only the part that is used takes memory.
constexpr size_t kDeepStackBytes = size_t{512} << 20;

thread_local Supervision* current = nullptr;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// Each page of fresh memory that a thread touches is a fault of its own.
int64_t thread_faults() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

}  // namespace

Supervision::Supervision(double seconds) : limit_seconds_(seconds), start_seconds_(thread_seconds()) {
  current = this;
}

Supervision::~Supervision() { current = nullptr; }

double Supervision::spent_seconds() const { return thread_seconds() - start_seconds_; }

void Supervision::note_allocation(size_t bytes) {
  unchecked_bytes_ += kBytesPerCall + bytes;
  // Only once, since what handles the error may allocate too.
  if (unchecked_bytes_ < kBytesBetweenChecks || stopped_) return;
  unchecked_bytes_ = 0;
  check_limits(bytes);
}

void Supervision::check() {
  if (current != nullptr) current->check_limits(0);
}

void Supervision::check_limits(size_t new_bytes) {
  const int64_t faults = thread_faults();
  if (start_faults_ < 0) start_faults_ = faults;
  const bool too_large =
      static_cast<size_t>(faults - start_faults_) * getpagesize() + new_bytes > kMaxMemoryBytes;
  stopped_ = too_large || spent_seconds() > limit_seconds_;
  if (too_large) fail("it is too complex: it takes more than {} of memory", formatted_bytes(kMaxMemoryBytes));
  if (stopped_) fail("it is too complex: it takes more than {:.3g} s", limit_seconds_);
}

void Supervision::note_warning(const std::string& message) {
  if (warning_.empty()) warning_ = message;
}

void run_on_deep_stack(const std::function<void()>& work) {
  std::exception_ptr failure;
  std::function<void()> body = [&] {
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
  };
  const auto enter = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kDeepStackBytes);
  pthread_t thread{};
  const int status = pthread_create(&thread, &attributes, enter, &body);
  pthread_attr_destroy(&attributes);
  if (status != 0) throw std::system_error(status, std::generic_category(), "starting a grammar compiler");
  pthread_join(thread, nullptr);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace katydid

extern "C" void* katydid_supervised_new(size_t bytes) {
  if (katydid::current != nullptr) katydid::current->note_allocation(bytes);
  return ::operator new(bytes);
}

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): xgrammar declares these.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw katydid::Error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  if (katydid::current != nullptr) katydid::current->note_warning(message);
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
