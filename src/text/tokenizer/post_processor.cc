#include "text/tokenizer/post_processor.h"

#include "base/format.h"

namespace katydid {
namespace {

int32_t read_id(const Setting& id, int32_t vocabulary_size) {
  if (id.count() >= vocabulary_size)
    id.refuse(formatted("is {}, which is not in the vocabulary", id.count()));
  return id.count();
}

int32_t read_token_and_id(const Setting& pair, int32_t vocabulary_size) {
  const std::vector<Setting> items = pair.items();
  if (items.size() != 2) pair.refuse("must be a token and its id");
  return read_id(items[1], vocabulary_size);
}

}  // namespace

PostProcessor::PostProcessor(const Setting& setting, int32_t vocabulary_size) {
  for (const Setting& step : setting.steps("processors")) {
    const std::string type = step["type"].text();
    // ByteLevel only adjusts offsets.
    if (type == "ByteLevel") continue;
    if (!before.empty() || !after.empty())
      step.refuse("is not supported after another step that adds tokens");
    if (type == "RobertaProcessing" || type == "BertProcessing") {
      before = {read_token_and_id(step["cls"], vocabulary_size)};
      after = {read_token_and_id(step["sep"], vocabulary_size)};
      continue;
    }
    if (type != "TemplateProcessing") step["type"].refuse_as_unsupported();
    int texts = 0;
    for (const Setting& item : step["single"].items()) {
      if (item.has("Sequence")) {
        ++texts;
        continue;
      }
      const Setting ids = step["special_tokens"][item["SpecialToken"]["id"].text()]["ids"];
      if (!ids) ids.refuse("is missing");
      for (const Setting& id : ids.items())
        (texts == 0 ? before : after).push_back(read_id(id, vocabulary_size));
    }
    if (texts != 1) step["single"].refuse("must hold the text exactly once");
  }
}

}  // namespace katydid
