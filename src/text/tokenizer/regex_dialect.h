#pragma once

#include <string>
#include <string_view>

namespace katydid {

// tokenizer.json's regular expressions are written for Oniguruma. This gives one that means the same to PCRE2
// in its UTF, UCP and multiline modes, or throws an Error that names what it cannot express.
std::string oniguruma_to_pcre2(std::string_view expression);

}  // namespace katydid
