#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace katydid {

// Anything that stops Katydid from doing what was asked. The message names the cause and is fit to show a
// user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A request that cannot be served as written. Other requests are unaffected.
class InvalidRequest : public Error {
 public:
  InvalidRequest(std::string field, const std::string& message) : Error(message), field_(std::move(field)) {}

  // The name of the field at fault.
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

}  // namespace katydid
