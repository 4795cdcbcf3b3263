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

std::vector<int32_t> read_special(const Setting& step, const Setting& item, int32_t vocabulary_size) {
  const Setting ids = step["special_tokens"][item["SpecialToken"]["id"].text()]["ids"];
  if (!ids) ids.refuse("is missing");
  std::vector<int32_t> tokens;
  for (const Setting& id : ids.items()) tokens.push_back(read_id(id, vocabulary_size));
  return tokens;
}

std::optional<PostProcessor::PairFrame> read_pair(const Setting& step, int32_t vocabulary_size) {
  if (!step["pair"]) return std::nullopt;
  PostProcessor::PairFrame frame;
  std::string texts;
  for (const Setting& item : step["pair"].items()) {
    const bool is_text = item.has("Sequence");
    const Setting type_id = item[is_text ? "Sequence" : "SpecialToken"]["type_id"];
    const int32_t type = type_id ? type_id.count() : 0;
    if (type == 1 && texts == "A") frame.second_type_lead = frame.second_type_lead.value_or(0);
    if (type != (frame.second_type_lead ? 1 : 0)) return std::nullopt;
    if (is_text) {
      texts += item["Sequence"]["id"].text();
      continue;
    }
    for (const int32_t id : read_special(step, item, vocabulary_size)) {
      (texts.empty() ? frame.before : texts == "A" ? frame.between : frame.after).push_back(id);
      if (texts == "A" && frame.second_type_lead) ++*frame.second_type_lead;
    }
  }
  return texts == "AB" ? std::optional(frame) : std::nullopt;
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
      pair = type == "BertProcessing" ? PairFrame{before, after, after, 0}
                                      : PairFrame{before, {after[0], after[0]}, after};
      continue;
    }
    if (type != "TemplateProcessing") step["type"].refuse_as_unsupported();
    int texts = 0;
    for (const Setting& item : step["single"].items()) {
      if (item.has("Sequence")) {
        ++texts;
        continue;
      }
      for (const int32_t id : read_special(step, item, vocabulary_size))
        (texts == 0 ? before : after).push_back(id);
    }
    if (texts != 1) step["single"].refuse("must hold the text exactly once");
    pair = read_pair(step, vocabulary_size);
  }
}

}  // namespace katydid
