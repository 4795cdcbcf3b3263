#pragma once

#include <string_view>

namespace katydid {

// The Jinja text of a chat template for an architecture whose makers ship none. Empty for all others.
std::string_view built_in_template(std::string_view architecture);

}  // namespace katydid
