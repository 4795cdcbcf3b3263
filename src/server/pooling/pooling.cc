#include "server/pooling/pooling.h"

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/lora_fields.h"
#include "server/openai/openai.h"
#include "server/request_fields.h"

namespace katydid::server::pooling {
namespace {

// Texts may be cut to fit, so the context length does not bound the work of tokenizing them.
constexpr size_t kMaxTextBytes = size_t{16} << 20;

// Gathers a job's requests, and their names.
class JobReader {
 public:
  JobReader(const Field& body, const Engine& engine, const ServingOptions& options)
      : engine_(engine),
        salt_(read_cache_salt(body["cache_salt"], body["extra_key"])),
        priority_(read_priority(body["priority"], options)),
        adapter_(read_adapter_choice(body["lora_path"], body["model"], engine, options)),
        rid_(body["rid"]) {
    refuse_unsupported_fields(body);
    // So that the wrong kind of model is the first complaint.
    validate_as_named(engine, {.prompt = {0}, .pool = true}, {});
  }

  // A text or token ids, or a list of either.
  void add_inputs(const Field& field) {
    if (field.is_blank()) field.reject_as_not("a text, token ids or a list of them, and not empty");
    for (const Field& input : is_list(field) ? elements(field) : std::vector{field}) {
      if (input.is_blank()) input.reject_as_not("a text or token ids, and not empty");
      if (input.json().is_string()) {
        add_text(input, *input.string());
      } else {
        add(input, {.prompt = input.integers(), .pool = true});
      }
    }
  }

  void add_text(const Field& field, std::string_view text, std::optional<std::string_view> second = {}) {
    text_bytes_ += text.size() + second.value_or("").size();
    if (text_bytes_ > kMaxTextBytes) {
      reject(field.name(), "a request's texts may come to {}, counting a query once for each document",
             formatted_bytes(kMaxTextBytes));
    }
    add(field, engine_.pooling_request(text, second));
  }

  static bool is_list(const Field& field) {
    return !field.is_blank() && field.json().is_array() && !field.json().front().is_number();
  }

  static std::vector<Field> elements(const Field& list) {
    if (std::ssize(*list.array()) > kMaxJobChoices) {
      reject(list.name(), "{} may hold at most {} entries", list.name(), kMaxJobChoices);
    }
    return list.elements();
  }

  // `write` makes the answer from the requests' names and their events.
  using Writer =
      std::function<std::string(const std::vector<std::string>&, const std::vector<Event>&, const Usage&)>;

  Job finish(Writer write) {
    job_.responder = std::make_unique<WholeResponder>(read_names(), std::move(write));
    return std::move(job_);
  }

 private:
  class WholeResponder final : public Responder {
   public:
    WholeResponder(std::vector<std::string> names, Writer write)
        : names_(std::move(names)), write_(std::move(write)) {}

    std::string whole(const std::vector<Event>& choices, const Usage& usage) override {
      for (const Event& choice : choices) {
        if (choice.pooled.empty()) fail("the request was aborted");
      }
      return write_(names_, choices, usage);
    }

    std::string request_name(size_t index) const override { return names_[index]; }

    // Its job is never streamed.
    std::string stream(const Event& /*event*/, const Usage& /*usage*/) override { return {}; }
    std::string end_stream(const Usage& /*usage*/) override { return {}; }
    std::string fail_stream(const Failure& /*failure*/) override { return {}; }

   private:
    std::vector<std::string> names_;
    Writer write_;
  };

  void add(const Field& field, Request request) {
    request.cache_salt = salt_;
    request.priority = priority_;
    request.adapter = adapter_;
    validate_as_named(engine_, request, {{"prompt", field.name()}});
    job_.requests.push_back(std::move(request));
  }

  std::vector<std::string> read_names() const {
    const size_t count = job_.requests.size();
    std::vector<std::string> names;
    if (rid_ && rid_.json().is_array()) {
      if (rid_.json().size() != count) rid_.reject_as_not("a string, or one for each input");
      for (const Field& name : rid_.elements()) names.push_back(read_label(name).value_or(random_name()));
      return names;
    }
    const std::string stem = read_label(rid_).value_or(random_name());
    while (names.size() < count) names.push_back(count == 1 ? stem : formatted("{}_{}", stem, names.size()));
    return names;
  }

  const Engine& engine_;
  std::string salt_;
  int64_t priority_;
  std::shared_ptr<const Adapter> adapter_;
  Field rid_;
  size_t text_bytes_ = 0;
  Job job_;
};

int32_t read_dimensions(const Field& field, const EngineInfo& info) {
  const int32_t dimensions = field.integer().value_or(info.pooled_size);
  if (dimensions < 1 || dimensions > info.pooled_size)
    field.reject_as_not(formatted("from 1 to {}", info.pooled_size));
  return dimensions;
}

// A shortened embedding is brought to length 1, as OpenAI's are.
std::vector<float> shortened(std::vector<float> values, int32_t dimensions) {
  if (std::ssize(values) == dimensions) return values;
  values.resize(dimensions);
  const double length = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  for (float& value : values) value = static_cast<float>(value / std::max(length, 1e-12));
  return values;
}

// Written by hand, as a JSON tree would widen each number to a double's digits.
std::string number_list(std::span<const float> values) {
  std::string text;
  for (const float value : values) text += formatted("{}{}", text.empty() ? "" : ",", value);
  return "[" + text + "]";
}

std::string base64_string(std::span<const float> values) {
  namespace base64 = boost::beast::detail::base64;
  std::string text(base64::encoded_size(values.size_bytes()), '\0');
  base64::encode(text.data(), values.data(), values.size_bytes());
  return '"' + text + '"';
}

Json meta_info(const std::string& name, const Event& event) {
  return {{"id", name},
          {"finish_reason", {{"type", "length"}, {"length", 0}}},
          {"prompt_tokens", event.prompt_tokens},
          {"weight_version", event.weight_version},
          {"num_retractions", event.preemptions}};
}

Job read_embeddings(const Json& json, const Engine& engine, const ServingOptions& options) {
  const Field body(json);
  JobReader reader(body, engine, options);
  if (engine.info().task == Task::kScore)
    reject("model", "this model gives scores, and no embeddings; use /v1/rerank");
  const std::string format = body["encoding_format"].string().value_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].reject_as_not("float or base64");
  const auto write_vector = format == "float" ? number_list : base64_string;
  const int32_t dimensions = read_dimensions(body["dimensions"], engine.info());
  const std::string model = read_label(body["model"]).value_or(options.model_name);
  reader.add_inputs(body["input"]);
  return reader.finish([=](const auto& /*names*/, const std::vector<Event>& events, const Usage& usage) {
    std::string data;
    for (const Event& event : events) {
      data += formatted(R"({}{{"object":"embedding","index":{},"embedding":{}}})", data.empty() ? "" : ",",
                        event.choice, write_vector(shortened(event.pooled, dimensions)));
    }
    return formatted(
        R"({{"object":"list","model":{0},"data":[{1}],"usage":{{"prompt_tokens":{2},"total_tokens":{2}}}}})",
        json_text(model), data, usage.prompt_tokens);
  });
}

Job read_encode(const Json& json, const Engine& engine, const ServingOptions& options) {
  const Field body(json);
  JobReader reader(body, engine, options);
  if (!body["text"] == !body["input_ids"]) reject("text", "give either text or input_ids");
  if (!body["is_cross_encoder_request"].is_blank())
    reject("is_cross_encoder_request", "is_cross_encoder_request is not supported; use /v1/rerank");
  const Field inputs = body.first_of({"text", "input_ids"});
  const int32_t dimensions = read_dimensions(body["dimensions"], engine.info());
  reader.add_inputs(inputs);
  return reader.finish([dimensions, batch = JobReader::is_list(inputs)](
                           const auto& names, const std::vector<Event>& events, const Usage& /*usage*/) {
    std::string answers;
    for (const Event& event : events) {
      answers += formatted(R"({}{{"embedding":{},"meta_info":{}}})", answers.empty() ? "" : ",",
                           number_list(shortened(event.pooled, dimensions)),
                           json_text(meta_info(names[event.choice], event)));
    }
    return batch ? "[" + answers + "]" : answers;
  });
}

Job read_rerank(const Json& json, const Engine& engine, const ServingOptions& options) {
  const Field body(json);
  if (engine.info().task != Task::kScore || engine.info().pooled_size != 1) {
    reject("model", "/v1/rerank needs a cross-encoder with one label, which this {} is not",
           engine.info().architecture);
  }
  JobReader reader(body, engine, options);
  if (!body["instruct"].is_blank())
    reject("instruct", "instruct is not supported: a cross-encoder takes no instructions");
  if (body["query"].is_blank()) body["query"].reject_as_not("a text that is not empty");
  const std::string query = *body["query"].string();
  if (body["documents"].is_blank()) body["documents"].reject_as_not("a list of texts that is not empty");
  std::vector<std::string> documents;
  for (const Field& document : JobReader::elements(body["documents"])) {
    if (!document) document.reject_as_not("a string");
    reader.add_text(document, query, documents.emplace_back(*document.string()));
  }
  const int32_t top = body["top_n"].integer().value_or(INT32_MAX);
  if (top < 1) body["top_n"].reject_as_not("at least 1");
  if (!body["return_documents"].boolean().value_or(true)) documents.clear();

  return reader.finish([top, documents = std::move(documents)](
                           const auto& names, const std::vector<Event>& events, const Usage& /*usage*/) {
    std::vector<size_t> order(events.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t index) { return events[index].pooled.front(); });
    order.resize(std::min<size_t>(order.size(), top));
    Json ranking = Json::array();
    for (const size_t index : order) {
      ranking.push_back({{"score", events[index].pooled.front()},
                         {"index", index},
                         {"meta_info", meta_info(names[index], events[index])}});
      if (!documents.empty()) ranking.back()["document"] = documents[index];
    }
    return json_text(ranking);
  });
}

}  // namespace

const Protocol kEmbeddings = {.read = read_embeddings, .refuse = openai::error_response};
const Protocol kEncode = {.read = read_encode, .refuse = openai::error_response};
const Protocol kRerank = {.read = read_rerank, .refuse = openai::error_response};

}  // namespace katydid::server::pooling
