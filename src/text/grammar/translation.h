#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "katydid/request.h"

namespace xgrammar {
class TokenizerInfo;
}

// From each kind of constraint to the one language that is compiled. All of it throws for bad input.
namespace katydid {

inline constexpr size_t kMaxConstraintBytes = size_t{512} << 10;

// The constraint as a "format" of xgrammar's structural tags, which can be made part of a larger one.
Json as_format(const Constraint& constraint);

struct Translation {
  std::string ebnf;
  // The constraint without its descriptions, and the tokens that it gives by id.
  std::string text;
  std::set<int64_t> token_ids;

  bool names(int32_t token, std::string_view spelling) const {
    return token_ids.contains(token) || text.find(spelling) != std::string::npos;
  }
};

Translation translate(const Constraint& constraint, const xgrammar::TokenizerInfo& vocabulary);

}  // namespace katydid
