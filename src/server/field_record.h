#pragma once

#include <unordered_set>

#include "base/json_fwd.h"

namespace katydid::server {

// While it lives, it notes each member that a Field on this thread is asked for. So a caller can tell what a
// protocol has passed over, without a second list of that protocol's fields.
class FieldRecord {
 public:
  FieldRecord() { current = this; }
  ~FieldRecord() { current = nullptr; }
  FieldRecord(const FieldRecord&) = delete;
  FieldRecord& operator=(const FieldRecord&) = delete;

  static void note(const Json* member) {
    if (current != nullptr) current->members_.insert(member);
  }

  bool has(const Json& member) const { return members_.contains(&member); }

 private:
  static inline thread_local FieldRecord* current = nullptr;

  std::unordered_set<const Json*> members_;
};

}  // namespace katydid::server
