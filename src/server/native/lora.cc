#include "base/error.h"
#include "base/json.h"
#include "engine/seam.h"
#include "katydid/adapters.h"
#include "server/adapter/chat_request.h"
#include "server/dispatcher.h"
#include "server/lora_fields.h"
#include "server/native/native.h"

namespace katydid::server::native {
namespace {

constexpr size_t kMaxBodyBytes = size_t{64} << 10;

// SGLang answers a refusal in the same shape as a success.
template <typename Change>
void change_adapters(const Call& call, const Change& change) {
  std::string refusal;
  try {
    const Json json = read_body(call, kMaxBodyBytes);
    change(Field(json));
  } catch (const InvalidRequest& error) {
    refusal = error.what();
  }
  Json loaded = Json::object();
  for (const auto& adapter : call.dispatcher.engine().adapters())
    loaded[adapter->source().name] = adapter->source().path;
  call.reply->send(
      {refusal.empty() ? 200 : 400,
       json_text({{"success", refusal.empty()}, {"error_message", refusal}, {"loaded_adapters", loaded}})});
}

void load_now(Call& call) {
  change_adapters(call, [&](const Field& body) {
    refuse_fields(body, {"load_inplace"});
    const AdapterSource source{required_string(body["lora_name"]), required_string(body["lora_path"]),
                               body["pinned"].boolean().value_or(false)};
    check_adapter_name(source.name, EngineSeam::options(call.dispatcher.engine()), call.dispatcher.options());
    call.dispatcher.load_adapter(source);
  });
}

}  // namespace

void load_lora_adapter(Call& call) { on_worker(load_now, call); }

void unload_lora_adapter(Call& call) {
  change_adapters(
      call, [&](const Field& body) { call.dispatcher.unload_adapter(required_string(body["lora_name"])); });
}

}  // namespace katydid::server::native
