#include "python/native/routes.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "server/field_record.h"
#include "server/native/native.h"
#include "server/openai/openai.h"
#include "server/pooling/pooling.h"

namespace katydid::python {
namespace {

// SGLang's and OpenAI's fields that a right request may carry without their being read.
constexpr std::string_view kHarmlessFields[] = {"logprob_start_len",
                                                "top_logprobs_num",
                                                "token_ids_logprob",
                                                "spaces_between_special_tokens",
                                                "stream_interval",
                                                "metadata",
                                                "store",
                                                "user"};

void refuse_unread(const Json& fields, const std::string& prefix, const server::FieldRecord& record) {
  if (fields.is_array()) {
    for (const Json& element : fields) refuse_unread(element, prefix, record);
  }
  if (!fields.is_object()) return;
  for (const auto& [name, value] : fields.get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(kHarmlessFields, name) > 0) continue;
    if (!record.has(value))
      reject(prefix + name, "{}{} is unknown, or has no use in this call", prefix, name);
    if (name == "sampling_params") refuse_unread(value, name + ".", record);
  }
}

template <const server::Protocol& Lenient>
server::Job read_strictly(const Json& body, const Engine& engine, const server::ServingOptions& options) {
  server::FieldRecord record;
  server::Job job = Lenient.read(body, engine, options);
  refuse_unread(body, "", record);
  return job;
}

template <const server::Protocol& Lenient>
constexpr server::Protocol kStrict = {.read = read_strictly<Lenient>,
                                      .refuse = server::openai::error_response};

}  // namespace

const server::Protocol& strict_protocol(std::string_view name) {
  if (name == "generate") return kStrict<server::native::kGenerate>;
  if (name == "chat") return kStrict<server::openai::kChat>;
  KATYDID_CHECK(name == "embed");
  return kStrict<server::pooling::kEncode>;
}

}  // namespace katydid::python
