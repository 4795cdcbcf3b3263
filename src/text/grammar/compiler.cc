#include "text/grammar/compiler.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "text/grammar/supervision.h"
#include "text/grammar/translation.h"
#include "text/unicode.h"

namespace katydid {
namespace {

// Compiling tries every token in every state, so a larger vocabulary gets more time.
constexpr double kMaxCompileSeconds = 10;
constexpr double kSmallVocabulary = 50'000;
constexpr size_t kCacheBytes = size_t{512} << 20;
constexpr size_t kMaxCacheEntries = 4096;
// Every request in a step waits for its slowest mask. A reply may use this much at once, and earns more with
// each token.
constexpr double kMaskSecondsInHand = 1;
constexpr double kMaskSecondsPerToken = 0.02;

// xgrammar takes a surrogate, or a character in more bytes than it needs, for a character. A reply's text
// would have several U+FFFD in its place.
bool is_fussy_lead(unsigned char byte) {
  return byte == 0xE0 || byte == 0xED || byte == 0xF0 || byte == 0xF4;
}

bool may_follow(char lead, char next) {
  const char pair[] = {lead, next};
  return !is_fussy_lead(lead) || unicode::scan_prefix({pair, 2}).kind != unicode::Prefix::Kind::kInvalid;
}

bool may_be_text(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); ++at) {
    const auto byte = static_cast<unsigned char>(bytes[at]);
    if (byte == 0xC0 || byte == 0xC1 || byte > 0xF4 || (at > 0 && !may_follow(bytes[at - 1], bytes[at])))
      return false;
  }
  return true;
}

class CompiledGrammar final : public Grammar {
 public:
  // `excluded` is a mask of the tokens that are never text here.
  CompiledGrammar(const xgrammar::CompiledGrammar& compiled, std::vector<int32_t> special_tokens,
                  std::vector<uint32_t> excluded)
      : compiled_(compiled), special_tokens_(std::move(special_tokens)), excluded_(std::move(excluded)) {}

  std::unique_ptr<GrammarState> start() const override { return std::make_unique<State>(*this); }
  std::span<const int32_t> special_tokens() const override { return special_tokens_; }
  size_t bytes() const { return compiled_.MemorySizeBytes() + excluded_.size() * sizeof(uint32_t); }

 private:
  class State final : public GrammarState {
   public:
    explicit State(const CompiledGrammar& grammar) : grammar_(grammar) {}

    bool allow_next(std::span<const int32_t> reply, std::span<uint32_t> mask) override {
      KATYDID_CHECK(mask.size() == grammar_.excluded_.size());
      const Supervision supervision(seconds_in_hand_);
      if (!matcher_) matcher_.emplace(grammar_.compiled_);
      // Drafts that were rejected are taken back.
      const auto wrong = std::ranges::mismatch(accepted_, reply).in1;
      if (wrong != accepted_.end()) matcher_->Rollback(static_cast<int>(accepted_.end() - wrong));
      accepted_.erase(wrong, accepted_.end());
      for (const int32_t token : reply.subspan(accepted_.size())) {
        if (!matcher_->AcceptToken(token)) fail("it does not allow the token {}", token);
        accepted_.push_back(token);
      }
      auto words = static_cast<int64_t>(mask.size());
      DLTensor tensor{.data = mask.data(),
                      .device = {kDLCPU, 0},
                      .ndim = 1,
                      .dtype = xgrammar::GetBitmaskDLType(),
                      .shape = &words};
      matcher_->FillNextTokenBitmask(&tensor);
      for (size_t word = 0; word < mask.size(); ++word) mask[word] &= ~grammar_.excluded_[word];
      if (!reply.empty()) keep_utf8_valid(reply.back(), mask);

      seconds_in_hand_ -= supervision.spent_seconds();
      if (seconds_in_hand_ < 0) fail("it is too complex: it takes too long to follow");
      seconds_in_hand_ = std::min(seconds_in_hand_ + kMaskSecondsPerToken, kMaskSecondsInHand);
      return matcher_->IsCompleted();
    }

   private:
    void keep_utf8_valid(int32_t last_token, std::span<uint32_t> mask) const {
      const xgrammar::TokenizerInfo info = grammar_.compiled_.GetTokenizerInfo();
      const std::vector<std::string>& texts = info.GetDecodedVocab();
      const char lead = texts[last_token].back();
      if (!is_fussy_lead(lead)) return;
      for (size_t token = 0; token < texts.size(); ++token) {
        if (!may_follow(lead, texts[token][0])) mask[token / 32] &= ~(1U << (token % 32));
      }
    }

    const CompiledGrammar& grammar_;
    std::optional<xgrammar::GrammarMatcher> matcher_;
    std::vector<int32_t> accepted_;
    double seconds_in_hand_ = kMaskSecondsInHand;
  };

  xgrammar::CompiledGrammar compiled_;
  std::vector<int32_t> special_tokens_;
  std::vector<uint32_t> excluded_;
};

// With a compiler of its own, since one that has been interrupted is not fit to use again.
xgrammar::CompiledGrammar compile_ebnf(const std::string& ebnf, const xgrammar::TokenizerInfo& vocabulary) {
  const auto compile = [&](bool cache) {
    return xgrammar::GrammarCompiler(vocabulary, /*max_threads=*/1, cache).CompileGrammar(ebnf);
  };
  try {
    return compile(true);
  } catch (const Error&) {
    // The cache lets like rules share their work, but fails on a pattern that repeats often.
    Supervision::check();
    return compile(false);
  }
}

// A refusal is remembered too, as it may have taken as long to reach.
struct Outcome {
  std::shared_ptr<const CompiledGrammar> grammar;
  std::string refusal;
};

std::string cache_key(const Constraint& constraint) {
  return static_cast<char>(constraint.kind) + constraint.source;
}

}  // namespace

struct GrammarCompiler::Implementation {
  struct Entry {
    std::string key;
    std::shared_future<Outcome> outcome;
    size_t bytes = 0;  // 0 while it is being compiled
  };

  // Not at start, so that a model which is never constrained pays nothing.
  const xgrammar::TokenizerInfo& vocabulary() {
    std::call_once(vocabulary_read, [this] {
      std::vector<std::string> texts(vocabulary_size);
      for (int32_t token = 0; token < vocabulary_size; ++token) {
        if (std::ranges::find(end_tokens, token) == end_tokens.end())
          texts[token] = tokenizer.token_bytes(token);
      }
      for (std::string& text : texts) {
        if (!may_be_text(text)) text.clear();
      }
      tokenizer_info.emplace(texts, xgrammar::VocabType::RAW, vocabulary_size, std::vector<int32_t>());
    });
    return *tokenizer_info;
  }

  std::shared_ptr<const CompiledGrammar> build(const Constraint& constraint) {
    const xgrammar::TokenizerInfo& info = vocabulary();
    const Supervision supervision(kMaxCompileSeconds * std::max(1.0, vocabulary_size / kSmallVocabulary));
    const Translation translation = translate(constraint, info);
    const auto check_warnings = [&] {
      if (!supervision.warning().empty()) fail("it cannot be enforced in full: {}", supervision.warning());
    };
    check_warnings();
    const xgrammar::CompiledGrammar compiled = compile_ebnf(translation.ebnf, info);
    check_warnings();

    std::vector<int32_t> named;
    std::vector<uint32_t> excluded(divide_up(vocabulary_size, 32));
    for (int32_t token = 0; token < std::ssize(excluded) * 32; ++token) {
      if (token < vocabulary_size && !info.GetDecodedVocab()[token].empty()) {
        if (!tokenizer.is_special(token)) continue;
        if (translation.names(token, tokenizer.token_bytes(token))) {
          named.push_back(token);
          continue;
        }
      }
      excluded[token / 32] |= 1U << (token % 32);
    }
    return std::make_shared<CompiledGrammar>(compiled, std::move(named), std::move(excluded));
  }

  Outcome attempt(const Constraint& constraint) {
    try {
      const std::shared_ptr<const CompiledGrammar> grammar = build(constraint);
      std::vector<uint32_t> mask(divide_up(vocabulary_size, 32));
      if (!grammar->start()->allow_next({}, mask) && std::ranges::count(mask, 0U) == std::ssize(mask)) {
        fail("no reply can fit it");
      }
      return {.grammar = grammar};
    } catch (const std::exception& error) {
      constexpr size_t kLongestMessage = 600;
      return {.refusal = std::string(error.what()).substr(0, kLongestMessage)};
    }
  }

  std::shared_future<Outcome> find_or_compile(const Constraint& constraint) {
    std::string key = cache_key(constraint);
    std::unique_lock lock(mutex);
    if (const auto found = by_key.find(key); found != by_key.end()) {
      entries.splice(entries.begin(), entries, found->second);
      return found->second->outcome;
    }
    std::promise<Outcome> promise;
    const auto entry = entries.insert(entries.begin(), {std::move(key), promise.get_future()});
    by_key.emplace(entry->key, entry);
    lock.unlock();

    Outcome outcome;
    try {
      run_on_deep_stack([&] { outcome = attempt(constraint); });
    } catch (...) {
      promise.set_exception(std::current_exception());
      lock.lock();
      forget(entry);
      throw;
    }
    const size_t bytes = entry->key.size() + (outcome.grammar ? outcome.grammar->bytes() : 0);
    promise.set_value(std::move(outcome));

    lock.lock();
    cached_bytes += entry->bytes = bytes;
    for (auto after = entries.end();
         std::prev(after) != entry && (cached_bytes > kCacheBytes || entries.size() > kMaxCacheEntries);) {
      if (const auto oldest = std::prev(after); oldest->bytes > 0) {
        forget(oldest);
      } else {
        after = oldest;
      }
    }
    return entry->outcome;
  }

  void forget(std::list<Entry>::iterator entry) {
    cached_bytes -= entry->bytes;
    by_key.erase(entry->key);
    entries.erase(entry);
  }

  const Tokenizer tokenizer;
  const int32_t vocabulary_size;
  const std::vector<int32_t> end_tokens;
  std::once_flag vocabulary_read;
  std::optional<xgrammar::TokenizerInfo> tokenizer_info;

  std::mutex mutex;
  std::list<Entry> entries;  // the last used first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key;
  size_t cached_bytes = 0;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int32_t vocabulary_size,
                                 std::vector<int32_t> end_tokens)
    : implementation_(new Implementation{std::move(tokenizer), vocabulary_size, std::move(end_tokens)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const Constraint& constraint) {
  // One that is too large is refused at once. Kept, it would crowd out the rest and be slow to look up.
  const Outcome outcome = constraint.source.size() > kMaxConstraintBytes
                              ? implementation_->attempt(constraint)
                              : implementation_->find_or_compile(constraint).get();
  if (!outcome.grammar) reject(constraint.name, "{}: {}", constraint.name, outcome.refusal);
  return outcome.grammar;
}

bool GrammarCompiler::knows(const Constraint& constraint) const {
  const std::string key = cache_key(constraint);
  const std::lock_guard lock(implementation_->mutex);
  const auto found = implementation_->by_key.find(key);
  return found != implementation_->by_key.end() && found->second->bytes > 0;
}

}  // namespace katydid
