#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace katydid {

struct ChatTemplateOptions {
  // A list of tool definitions. A null pointer or a JSON null means that there are none.
  const Json* tools = nullptr;
  // An object of further template variables, such as enable_thinking: a request's chat_template_kwargs.
  const Json* variables = nullptr;
  bool add_generation_prompt = true;
  // Ends the prompt inside the last message, so that the model goes on writing it. Needs
  // add_generation_prompt to be off.
  bool continue_final_message = false;
};

// Turns a conversation into a model's prompt, as transformers' apply_chat_template does. It is immutable,
// cheap to copy and safe to use from many threads.
class ChatTemplate {
 public:
  // Reads the templates and special tokens in a model's folder; the result is empty when it has no template.
  // `replacement`, the value of --chat-template, is a file, the name of one of the model's own templates, or
  // the text of a template. Where the folder has none, one that is built in for `architecture` serves. Throws
  // an Error that names the file and line of a faulty template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::string& replacement = "",
                                          std::string_view architecture = {});

  // `messages` is a list of objects in OpenAI's form. Content may be a string, null or a list of text parts,
  // whichever form the template was written for, and tool-call arguments may be JSON text. The prompt already
  // holds its special tokens, so encode it without adding any. Throws InvalidRequest.
  std::string render(const Json& messages, const ChatTemplateOptions& options = {}) const;

 private:
  struct Contents;

  explicit ChatTemplate(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace katydid
