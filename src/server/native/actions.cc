#include <algorithm>
#include <charconv>
#include <chrono>
#include <ctime>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "engine/ranks/layout.h"
#include "engine/speculation/settings.h"
#include "models/adapters/adapter_weights.h"
#include "server/dispatcher.h"
#include "server/native/native.h"
#include "server/openai/openai.h"
#include "server/request_fields.h"
#include "server/server.h"

namespace katydid::server::native {
namespace {

using Clock = std::chrono::steady_clock;

// These are parsed on the I/O thread, so that they work while the workers are busy.
constexpr size_t kMaxManagementBytes = size_t{64} << 10;
constexpr double kLongestWaitSeconds = 3600;
constexpr const char* kPlainText = "text/plain; charset=utf-8";

std::optional<std::string> query_value(const HttpRequest& request, const std::string& name) {
  const std::string query = "&" + request.query + "&";
  const size_t found = query.find("&" + name + "=");
  if (found == std::string::npos) return std::nullopt;
  const size_t start = found + name.size() + 2;
  return query.substr(start, query.find('&', start) - start);
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <typename Value>
Json value_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json model_fields(const Call& call) {
  const ServerOptions& options = call.options;
  const EngineOptions& engine = options.engine;
  const WeightUpdate weights = EngineSeam::current_weights(call.dispatcher.engine());
  return {{"model_path", weights.model},
          {"served_model_name", options.serving.model_name},
          {"tokenizer_path", engine.tokenizer_path.empty() ? engine.model : engine.tokenizer_path},
          {"reasoning_parser", text_or_null(call.dispatcher.options().reasoning_parser)},
          {"tool_call_parser", text_or_null(call.dispatcher.options().tool_call_parser)},
          {"weight_version", weights.version.value_or("")}};
}

// The flags as they were given, under SGLang's names, but for the keys.
Json launch_fields(const ServerOptions& options) {
  const EngineOptions& engine = options.engine;
  const ServingOptions& serving = options.serving;
  const std::string& variables = serving.default_template_variables;
  return {{"host", options.http.host},
          {"revision", text_or_null(engine.revision)},
          {"download_dir", text_or_null(engine.download_dir)},
          {"load_format", engine.load_format == LoadFormat::kDummy ? "dummy" : "auto"},
          {"dtype", "auto"},
          {"quantization", text_or_null(engine.quantization)},
          {"kv_cache_dtype", engine.kv_cache_type == CacheType::kFloat8 ? "fp8_e4m3" : "auto"},
          {"json_model_override_args",
           engine.json_model_override_args.empty() ? "{}" : engine.json_model_override_args},
          {"chat_template", text_or_null(engine.chat_template)},
          {"default_chat_template_kwargs", variables.empty() ? Json() : parse_json(variables, "variables")},
          {"sampling_defaults", serving.model_sampling_defaults ? "model" : "openai"},
          {"random_seed", value_or_null(engine.seed)},
          {"base_gpu_id", engine.gpu_index},
          {"threads", value_or_null(engine.threads)},
          {"mem_fraction_static", value_or_null(engine.mem_fraction)},
          {"max_total_tokens", value_or_null(engine.max_total_tokens)},
          {"max_queued_requests", value_or_null(options.max_queued_requests)},
          {"cuda_graph_max_bs", value_or_null(engine.max_graph_batch)},
          {"disable_cuda_graph", engine.max_graph_batch == 0},
          {"disable_radix_cache", !engine.prefix_cache},
          {"disable_overlap_schedule", !engine.overlap},
          {"schedule_policy", engine.schedule_policy == SchedulePolicy::kArrival ? "fcfs" : "lpm"},
          {"enable_deterministic_inference", engine.deterministic},
          {"watchdog_timeout", engine.stall_seconds},
          {"enable_priority_scheduling", serving.priority_scheduling},
          {"schedule_low_priority_values_first", serving.low_priority_values_first},
          {"incremental_streaming_output", serving.incremental_streaming},
          {"enable_metrics", true},
          {"tp_size", engine.tp_size},
          {"dp_size", replicas_of(engine) * layout_of(engine).attention_groups},
          {"enable_dp_attention", engine.dp_attention},
          {"pp_size", 1},
          {"ep_size", engine.ep_size},
          {"gpu_id_step", engine.gpu_step},
          {"disaggregation_mode", "null"},
          {"speculative_algorithm", text_or_null(name_of(engine.speculation))},
          {"speculative_draft_model_path", text_or_null(engine.draft_model)},
          {"max_mamba_cache_size", value_or_null(engine.recurrent_states)},
          {"swa_full_tokens_ratio", value_or_null(engine.window_cache_ratio)},
          {"kv_events", nullptr}};
}

// One object for each replica. Routers choose a server by these.
Json load_fields(const Dispatcher& dispatcher) {
  const std::vector<Statistics> replicas = EngineSeam::replica_statistics(dispatcher.engine());
  const int64_t slots = dispatcher.engine().info().max_running_requests / std::ssize(replicas);
  int64_t running = 0;
  for (const Statistics& now : replicas) running += now.running;
  Json loads = Json::array();
  for (const Statistics& now : replicas) {
    // Tokens are counted for the whole server.
    const double share = running > 0 ? ratio(now.running, running) : ratio(1, std::ssize(replicas));
    loads.push_back({{"dp_rank", loads.size()},
                     {"num_running_reqs", now.running},
                     {"num_waiting_reqs", now.queued},
                     {"num_waiting_uncached_tokens", now.queued_tokens},
                     {"num_used_tokens", now.used_tokens},
                     {"num_total_tokens", now.used_tokens + now.queued_tokens},
                     {"max_total_num_tokens", now.total_tokens},
                     {"max_running_requests", slots},
                     {"token_usage", ratio(now.used_tokens, now.total_tokens)},
                     {"gen_throughput", share * dispatcher.metrics().throughput()},
                     {"cache_hit_rate", ratio(now.cached_tokens, now.prompt_tokens)},
                     {"utilization", ratio(now.running, slots)}});
  }
  return loads;
}

void tokenize_now(Call& call) {
  const Json json = read_body(call, kMaxTextBytes);
  const Field body(json);
  const Engine& engine = call.dispatcher.engine();
  const Field prompt = body["prompt"];
  if (!prompt == !body["messages"]) reject("prompt", "give either prompt or messages");
  // A chat template writes its own special tokens.
  const bool special = body["add_special_tokens"].boolean().value_or(static_cast<bool>(prompt));
  Json tokens = Json::array();
  Json counts = Json::array();
  for (const std::string& text :
       prompt ? prompt.strings() : std::vector{openai::chat_prompt(json, engine, call.options.serving)}) {
    tokens.push_back(engine.tokenize(text, special));
    counts.push_back(tokens.back().size());
  }
  const bool several = prompt && prompt.json().is_array();
  answer(call, {{"tokens", std::move(several ? tokens : tokens.front())},
                {"count", std::move(several ? counts : counts.front())},
                {"max_model_len", engine.info().context_length}});
}

void detokenize_now(Call& call) {
  const Json json = read_body(call, kMaxTextBytes);
  const Field body(json);
  const Engine& engine = call.dispatcher.engine();
  const bool skip_special = body["skip_special_tokens"].boolean().value_or(true);
  const auto text_of = [&](const Field& field) {
    if (!field) field.reject_as_not("an array of token ids");
    const std::vector<int32_t> tokens = field.integers();
    for (const int32_t token : tokens) {
      if (token >= 0 && token < engine.info().vocabulary_size) continue;
      reject(field.name(), "{} holds the token id {}, but this model's ids run from 0 to {}", field.name(),
             token, engine.info().vocabulary_size - 1);
    }
    return engine.detokenize(tokens, skip_special);
  };
  const Field tokens = body["tokens"];
  if (tokens.is_blank() || !tokens.array()->front().is_array())
    return answer(call, {{"text", text_of(tokens)}});
  Json texts = Json::array();
  for (const Field& list : tokens.elements()) texts.push_back(text_of(list));
  answer(call, {{"text", std::move(texts)}});
}

void update_weights_now(Call& call) {
  Json outcome = {{"success", true}, {"message", "The weights were updated."}, {"num_paused_requests", 0}};
  try {
    const Json json = read_body(call, kMaxManagementBytes);
    const Field body(json);
    if (body["model_path"].is_blank()) body["model_path"].reject_as_not("a folder or a repository");
    const std::string format = body["load_format"].string().value_or("auto");
    if (format != "auto" && format != "safetensors") body["load_format"].reject_as_not("auto or safetensors");
    call.dispatcher.update_weights({.model = *body["model_path"].string(),
                                    .version = read_label(body["weight_version"]),
                                    .abort_requests = body["abort_all_requests"].boolean().value_or(false)});
  } catch (const InvalidRequest& error) {
    outcome.update({{"success", false}, {"message", error.what()}});
    return call.reply->send({400, json_text(outcome)});
  }
  if (call.dispatcher.paused()) outcome["num_paused_requests"] = call.dispatcher.engine().statistics().queued;
  answer(call, outcome);
}

// Answers once no step that came before the change is still under way.
void change_pause(const Call& call, Pause pause, const char* message) {
  call.dispatcher.set_pause(pause);
  call.dispatcher.poll([&engine = call.dispatcher.engine(), reply = call.reply, message] {
    if (!EngineSeam::pause_settled(engine)) return false;
    reply->send({.body = json_text({{"message", message}, {"status", "ok"}})});
    return true;
  });
}

}  // namespace

Json read_body(const Call& call, size_t limit) {
  const std::string& body = call.request.body;
  if (body.size() > limit)
    reject("", "the body of {} may be at most {}", call.request.path, formatted_bytes(limit));
  return body.empty() ? Json::object() : parse_body(body);
}

void on_worker(Action action, Call& call) {
  Dispatcher& dispatcher = call.dispatcher;
  dispatcher.post([action, call = std::move(call)]() mutable { perform(action, call); });
}

void answer(const Call& call, const Json& body) { call.reply->send({.body = json_text(body)}); }

void perform(Action action, Call& call) {
  const std::shared_ptr<HttpReply> reply = call.reply;
  try {
    action(call);
  } catch (const InvalidRequest& error) {
    reply->send(openai::error_response({400, error.what(), error.field()}));
  } catch (const std::exception& error) {
    reply->send(openai::error_response({500, error.what()}));
  }
}

void model_info(Call& call) {
  Json info = model_fields(call);
  info.update({{"is_generation", call.dispatcher.engine().info().task == Task::kGenerate},
               {"model_type", text_or_null(call.dispatcher.engine().info().model_type)},
               {"architectures", Json::array({call.dispatcher.engine().info().architecture})},
               {"preferred_sampling_params", nullptr},
               {"has_image_understanding", false},
               {"has_audio_understanding", false}});
  answer(call, info);
}

void server_info(Call& call) {
  const EngineInfo& engine = call.dispatcher.engine().info();
  Json info = model_fields(call);
  info.update(launch_fields(call.options));
  info.update({{"version", KATYDID_VERSION},
               {"startup_time", {{"scheduler_e2e", call.startup_seconds}}},
               {"port", call.port},
               {"nnodes", EngineSeam::machines(call.dispatcher.engine())},
               {"device", engine.on_gpu ? "cuda" : "cpu"},
               {"is_embedding", engine.task != Task::kGenerate},
               {"skip_tokenizer_init", !engine.has_tokenizer},
               {"context_length", engine.context_length},
               {"max_total_num_tokens", engine.max_total_tokens},
               {"max_req_input_len", std::min<int64_t>(engine.context_length, engine.max_total_tokens) - 1},
               {"max_running_requests", engine.max_running_requests},
               {"chunked_prefill_size", engine.chunked_prefill_size},
               {"page_size", engine.page_size},
               {"internal_states", load_fields(call.dispatcher)}});
  const AdapterRoom* room = EngineSeam::adapter_room(call.dispatcher.engine());
  info["enable_lora"] = room != nullptr;
  if (room != nullptr) info.update({{"max_loras_per_batch", room->slots}, {"max_lora_rank", room->max_rank}});
  if (engine.draft_tokens > 0) {
    info["speculative_num_steps"] = engine.draft_tokens;
    info["speculative_num_draft_tokens"] = engine.draft_tokens + 1;
    size_t replica = 0;
    for (const Statistics& now : EngineSeam::replica_statistics(call.dispatcher.engine()))
      info["internal_states"][replica++]["avg_spec_accept_length"] = accept_length(now);
  }
  answer(call, info);
}

void loads(Call& call) {
  Json replicas = load_fields(call.dispatcher);
  if (const std::optional<std::string> wanted = query_value(call.request, "dp_rank")) {
    size_t index = 0;
    while (index < replicas.size() && std::to_string(index) != *wanted) ++index;
    if (index == replicas.size()) reject("dp_rank", "dp_rank must be from 0 to {}", replicas.size() - 1);
    replicas = Json::array({replicas[index]});
  }
  const std::string format = query_value(call.request, "format").value_or("json");
  if (format != "json" && format != "prometheus") reject("format", "format must be json or prometheus");
  if (format == "prometheus") {
    std::string text;
    for (const auto& [name, value] : replicas[0].get_ref<const Json::object_t&>()) {
      if (name == "dp_rank") continue;
      text += formatted("# TYPE sglang_{} gauge\n", name);
      for (const Json& replica : replicas) {
        text += formatted("sglang_{}{{dp_rank=\"{}\"}} {}\n", name, json_text(replica["dp_rank"]),
                          json_text(replica[name]));
      }
    }
    return call.reply->send({.body = std::move(text), .content_type = kPrometheusText});
  }
  int64_t tokens = 0;
  for (const Json& replica : replicas) tokens += replica["num_total_tokens"].get<int64_t>();
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  char timestamp[32];
  std::strftime(timestamp, sizeof timestamp, "%FT%T+00:00", gmtime_r(&now, &parts));
  answer(call, {{"timestamp", timestamp},
                {"version", KATYDID_VERSION},
                {"loads", replicas},
                {"aggregate", {{"total_tokens", tokens}}}});
}

void load(Call& call) {
  Json replicas = Json::array();
  for (const Statistics& now : EngineSeam::replica_statistics(call.dispatcher.engine())) {
    replicas.push_back({{"dp_rank", replicas.size()},
                        {"num_reqs", now.running + now.queued},
                        {"num_waiting_reqs", now.queued},
                        {"num_tokens", now.used_tokens + now.queued_tokens},
                        {"num_pending_tokens", now.queued_tokens}});
  }
  answer(call, replicas);
}

void tokenize(Call& call) { on_worker(tokenize_now, call); }

void detokenize(Call& call) { on_worker(detokenize_now, call); }

void flush_cache(Call& call) {
  const std::string text = query_value(call.request, "timeout").value_or("0");
  double seconds = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), seconds).ptr;
  const bool in_range = seconds >= 0 && seconds <= kLongestWaitSeconds;
  if (end != text.data() + text.size() || !in_range) {
    reject("timeout", "timeout must be from 0 to {} seconds", kLongestWaitSeconds);
  }
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  call.dispatcher.poll([&dispatcher = call.dispatcher, reply = call.reply, deadline] {
    if (dispatcher.idle() || (dispatcher.paused() && dispatcher.engine().statistics().running == 0)) {
      dispatcher.clear_prefix_cache();
      reply->send({.body = "Cache flushed.\n", .content_type = kPlainText});
      return true;
    }
    if (Clock::now() < deadline) return false;
    reply->send({400, "The cache was not flushed, because requests are still active.\n", kPlainText});
    return true;
  });
}

void abort_request(Call& call) {
  const Json json = read_body(call, kMaxManagementBytes);
  const Field body(json);
  const bool all = body["abort_all"].boolean().value_or(false);
  const std::string prefix = read_label(body["rid"]).value_or("");
  // Every name starts with the empty prefix.
  if (!all && prefix.empty()) reject("rid", "give a rid, or abort_all");
  call.dispatcher.abort(all ? "" : prefix);
  call.reply->send({});
}

void pause_generation(Call& call) {
  const Json json = read_body(call, kMaxManagementBytes);
  const Field field = Field(json)["mode"];
  const std::string mode = field.string().value_or("abort");
  if (mode != "abort" && mode != "retract" && mode != "in_place")
    field.reject_as_not("abort, retract or in_place");
  if (mode == "abort") call.dispatcher.abort("");
  change_pause(call, mode == "in_place" ? Pause::kInPlace : Pause::kRetract, "Generation is paused.");
}

void continue_generation(Call& call) { change_pause(call, Pause::kNone, "Generation continues."); }

void update_weights_from_disk(Call& call) { on_worker(update_weights_now, call); }

}  // namespace katydid::server::native
