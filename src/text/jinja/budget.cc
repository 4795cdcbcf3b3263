#include "text/jinja/budget.h"

#include "base/error.h"

namespace katydid::jinja {
namespace {

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(const Limits& limits) : limits_(limits) { current = this; }

Budget::~Budget() { current = nullptr; }

void Budget::spend(size_t steps) {
  if (current == nullptr) return;
  if (steps > current->limits_.steps - current->steps_) {
    fail("rendering takes more than {} steps", current->limits_.steps);
  }
  current->steps_ += steps;
}

void Budget::check_text_size(size_t bytes) {
  if (current != nullptr && bytes > current->limits_.text_bytes) {
    fail("the text grows beyond {}", formatted_bytes(current->limits_.text_bytes));
  }
}

Budget::Level::Level() {
  if (current == nullptr) return;
  spend(1);
  if (current->depth_ == current->limits_.depth) fail("the recursion goes too deep");
  ++current->depth_;
}

Budget::Level::~Level() {
  if (current != nullptr) --current->depth_;
}

}  // namespace katydid::jinja
