#include "server/lora_fields.h"

#include "base/error.h"
#include "engine/seam.h"
#include "server/request_fields.h"

namespace katydid::server {
namespace {

[[noreturn]] void refuse_name(const Field& field, const std::string& name, const Engine& engine) {
  if (EngineSeam::adapter_room(engine) == nullptr) {
    reject(field.name(), "{} names the LoRA adapter {}, and adapters need a start with --enable-lora",
           field.name(), name);
  }
  reject(field.name(), "{} names {}, and no such adapter is loaded; /v1/models lists those that are",
         field.name(), name);
}

// SGLang's examples send "default", or the path that it was started with.
bool means_the_model(const std::string& name, const Engine& engine) {
  return name.empty() || name == "default" || name == EngineSeam::options(engine).model ||
         name == EngineSeam::current_weights(engine).model;
}

// With `strict`, a name must be known. Otherwise only one that is clearly an adapter's must.
std::shared_ptr<const Adapter> adapter_of_model(const Field& model, bool strict, const Engine& engine,
                                                const ServingOptions& options) {
  const std::string name = read_label(model).value_or("");
  if (name.empty() || name == options.model_name) return nullptr;
  if (auto adapter = engine.adapter(name)) return adapter;
  const bool has_base = name.starts_with(options.model_name + ":");
  const size_t colon = has_base ? options.model_name.size() : name.find(':');
  const std::string own = colon != std::string::npos ? name.substr(colon + 1) : name;
  if (auto adapter = engine.adapter(own)) return adapter;
  if (has_base || (strict && !means_the_model(name, engine))) refuse_name(model, own, engine);
  return nullptr;
}

}  // namespace

std::shared_ptr<const Adapter> read_adapter_choice(const Field& lora_path, const Field& model,
                                                   const Engine& engine, const ServingOptions& options) {
  // An unknown model might be an adapter that has been unloaded, and the model alone must not answer for it.
  const bool strict = lora_path.is_blank() && EngineSeam::adapter_room(engine) != nullptr;
  std::shared_ptr<const Adapter> of_model = adapter_of_model(model, strict, engine, options);
  if (lora_path.is_blank()) return of_model;
  const std::string name = read_label(lora_path).value_or("");
  std::shared_ptr<const Adapter> adapter = engine.adapter(name);
  if (!adapter) refuse_name(lora_path, name, engine);
  if (of_model && of_model != adapter)
    reject(lora_path.name(), "model and lora_path name different adapters");
  return adapter;
}

void check_adapter_name(const std::string& name, const EngineOptions& engine, const ServingOptions& options) {
  if (name == options.model_name || name == "default" || name == engine.model)
    reject("lora_name", "an adapter cannot have the model's own name, {}", name);
}

}  // namespace katydid::server
