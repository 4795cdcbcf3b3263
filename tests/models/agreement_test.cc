// Agreeing with transformers means that our error against its FP32 run is at most twice that of its own BF16
// run, both in the root mean square and at the worst logit. Where attention is sparse, all runs attend to the
// tokens that the FP32 run selects, and our own selection is held to the same allowance by itself.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <set>

#include "base/format.h"
#include "checkpoint/safetensors.h"
#include "models/parameters.h"
#include "tests/backends/backends.h"
#include "tests/models/given_selection.h"
#include "tests/models/model_driver.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

namespace fs = std::filesystem;
using Piece = ModelDriver::Piece;

constexpr float kWrongGain = 1.25F;
constexpr double kSlightlyWrongTheta = 1.25;
// On a short prompt, a trained model minds a slightly wrong theta less than it minds BF16.
constexpr double kWrongTheta = 0.1;

enum class Feeding : uint8_t { kWhole, kChunksThenDecode };
enum class Selecting : uint8_t { kAsTransformers, kOurselves };

// Uneven chunks that straddle pages, then the continuation a token at a time. The sequences differ in length,
// so some steps mix the two.
int32_t piece_size(const ExpectedSequence& sequence, int32_t done, int32_t step, Feeding feeding) {
  if (feeding == Feeding::kWhole) return static_cast<int32_t>(sequence.tokens.size());
  return std::clamp(sequence.prompt_size() - done, 1, 7 + 19 * step);
}

// One checkpoint on one backend, and what it should compute.
class Trial {
 public:
  Trial(const BackendChoice& backend, const fs::path& folder, const Expected& expected,
        const std::string& overrides = {}, Selecting selecting = Selecting::kAsTransformers)
      : sequences_(expected.sequences) {
    size_t context = 0;
    for (const ExpectedSequence& sequence : sequences_) context = std::max(context, sequence.tokens.size());
    Safetensors tensors(folder);
    const Config config = read_model_config(folder, overrides);
    std::unique_ptr<Backend> device = backend.make();
    if (expected.selection && selecting == Selecting::kAsTransformers) {
      auto given = std::make_unique<GivenSelection>(std::move(device), sequences_);
      given_ = given.get();
      device = std::move(given);
    }
    driver_.emplace(std::move(device), config, &tensors, count(), static_cast<int32_t>(context),
                    read_quantization(config, folder, expected.quantization));
  }

  Swaps take_swaps() { return given_->take_swaps(); }

  LogitError error(Feeding feeding) {
    std::vector<double> errors;
    std::vector<int32_t> done(count());
    for (int32_t step = 0;; ++step) {
      std::vector<Piece> pieces;
      for (int32_t index = 0; index < count(); ++index) {
        if (done[index] == std::ssize(sequences_[index].tokens)) continue;
        const int32_t size = piece_size(sequences_[index], done[index], step, feeding);
        pieces.push_back(piece(index, done[index], size));
        done[index] += size;
      }
      if (pieces.empty()) break;
      append_errors(pieces, driver_->logits(announced(pieces)), errors);
    }
    LogitError total;
    for (const double error : errors) {
      total.root_mean_square += error * error / static_cast<double>(errors.size());
      total.largest = std::max(total.largest, std::abs(error));
    }
    total.root_mean_square = std::sqrt(total.root_mean_square);
    return total;
  }

  // Decodes as a server does, and returns FP32's lead wherever we chose another token. Each step is given the
  // expected token, so that one near tie does not spoil all that follows it.
  std::vector<float> leads_where_greedy_differs() {
    driver_->warm_up();
    std::vector<Piece> pieces;
    for (int32_t index = 0; index < count(); ++index) {
      pieces.push_back(piece(index, 0, sequences_[index].prompt_size() - 1));
    }
    driver_->feed(announced(pieces));
    std::vector<float> leads;
    for (int32_t step = 0; step < std::ssize(sequences_.front().leads); ++step) {
      for (int32_t index = 0; index < count(); ++index) {
        pieces[index] = piece(index, sequences_[index].prompt_size() - 1 + step, 1);
      }
      const std::vector<ScoredToken> chosen = driver_->choose(announced(pieces));
      for (int32_t index = 0; index < count(); ++index) {
        const ExpectedSequence& sequence = sequences_[index];
        if (chosen[index].token != sequence.choices[step]) leads.push_back(sequence.leads[step]);
      }
    }
    return leads;
  }

 private:
  int32_t count() const { return static_cast<int32_t>(sequences_.size()); }

  Piece piece(int32_t index, int32_t first, int32_t size) const {
    return {index, first, std::span(sequences_[index].tokens).subspan(first, size)};
  }

  std::vector<Piece> announced(std::vector<Piece> pieces) {
    if (given_ != nullptr) given_->announce(pieces);
    return pieces;
  }

  void append_errors(const std::vector<Piece>& pieces, const std::vector<float>& logits,
                     std::vector<double>& errors) const {
    const size_t vocabulary = driver_->model().facts().vocabulary;
    const float* rows = logits.data();
    for (const Piece& piece : pieces) {
      for (size_t offset = 0; offset < piece.tokens.size() * kSamplesPerPosition; ++offset) {
        const size_t sample = size_t{kSamplesPerPosition} * piece.first + offset;
        const float ours = rows[offset / kSamplesPerPosition * vocabulary +
                                random_bits(piece.sequence, sample) % vocabulary];
        errors.push_back(ours - sequences_[piece.sequence].logits.at(sample));
      }
      rows += piece.tokens.size() * vocabulary;
    }
  }

  const std::vector<ExpectedSequence>& sequences_;
  std::optional<ModelDriver> driver_;
  GivenSelection* given_ = nullptr;  // the driver's backend, where attention is sparse
};

// Prints the error as a multiple of BF16's. A NaN does not agree.
bool agrees(std::string_view what, const LogitError& error, const Expected& expected) {
  const double typical = error.root_mean_square / expected.bfloat16_error.root_mean_square;
  const double worst = error.largest / expected.bfloat16_error.largest;
  std::cout << formatted("  {} {:.2f}/{:.2f}", what, typical, worst);
  return typical <= kAllowance && worst <= kAllowance;
}

// Prints the swaps as a multiple of BF16's, and how many were far from the cut-off.
bool selects_alike(const Swaps& swaps, const ExpectedSelection& expected) {
  const double ratio = static_cast<double>(swaps.all) / static_cast<double>(expected.swaps);
  std::cout << formatted(" (swaps {:.2f}, {} far)", ratio, swaps.far_from_cut_off);
  return ratio <= kAllowance && swaps.far_from_cut_off == 0;
}

// The model as it serves. Its worst logit is left out, since that only says which token a run happened to
// swap.
void check_own_selection(const BackendChoice& backend, const fs::path& folder, const Expected& expected) {
  const ExpectedSelection& selection = *expected.selection;
  const auto typical_error = [&](std::string_view what, Trial& trial, Feeding feeding) {
    const double ratio = trial.error(feeding).root_mean_square / selection.error.root_mean_square;
    std::cout << formatted("  {} {:.2f}", what, ratio);
    return ratio;
  };
  {
    Trial trial(backend, folder, expected, "", Selecting::kOurselves);
    EXPECT_LE(typical_error("own selection", trial, Feeding::kChunksThenDecode), kAllowance);
    for (const float lead : trial.leads_where_greedy_differs())
      EXPECT_LE(lead, kAllowance * selection.lead_error);
  }
  {
    const size_t all = expected.sequences.front().tokens.size();
    Trial trial(backend, folder, expected, formatted(R"({{"index_topk": {}}})", all), Selecting::kOurselves);
    EXPECT_GT(typical_error("no selection", trial, Feeding::kWhole), kAllowance);
  }
  Trial trial(backend, folder, expected,
              formatted(R"({{"indexer_rope_interleave": {}}})", !selection.rope_interleave));
  trial.error(Feeding::kWhole);
  std::cout << "  wrong index pairs";
  EXPECT_FALSE(selects_alike(trial.take_swaps(), selection));
}

void check_agreement(const BackendChoice& backend, const fs::path& folder, const fs::path& expected_file,
                     double theta_factor) {
  SCOPED_TRACE(expected_file.string());
  const Expected expected = read_expected(expected_file, takes_float8_input(*backend.make()));
  std::cout << formatted("{:<24}", expected_file.stem().string());
  {
    Trial trial(backend, folder, expected);
    // Chunks come first, so that they cannot pass on what the whole prompt left in the cache.
    for (const Feeding feeding : {Feeding::kChunksThenDecode, Feeding::kWhole}) {
      EXPECT_TRUE(agrees(feeding == Feeding::kWhole ? "whole" : "chunked", trial.error(feeding), expected));
      EXPECT_TRUE(!expected.selection || selects_alike(trial.take_swaps(), *expected.selection));
    }
    const std::vector<float> leads = trial.leads_where_greedy_differs();
    for (const float lead : leads) EXPECT_LE(lead, kAllowance * expected.bfloat16_lead_error);
    std::cout << formatted("  greedy differences {}", leads.size());
    if (!leads.empty())
      std::cout << formatted(" (largest lead {})", *std::max_element(leads.begin(), leads.end()));
  }
  if (expected.selection) check_own_selection(backend, folder, expected);
  if (expected.rope_theta) {
    Trial trial(backend, folder, expected,
                formatted(R"({{"rope_theta": {}}})", *expected.rope_theta * theta_factor));
    EXPECT_FALSE(agrees("wrong theta", trial.error(Feeding::kWhole), expected));
  }
  if (expected.experts_per_token > 0) {
    Trial trial(backend, folder, expected,
                formatted(R"({{"num_experts_per_tok": {}}})", expected.experts_per_token == 1 ? 2 : 1));
    EXPECT_FALSE(agrees("wrong experts", trial.error(Feeding::kWhole), expected));
  }
  const TemporaryFolder perturbed;
  copy_with_scaled_tensor(folder, perturbed.path(), expected.norm_gain, kWrongGain, expected.gain_offset);
  EXPECT_FALSE(
      agrees("wrong gain", Trial(backend, perturbed.path(), expected).error(Feeding::kWhole), expected));
  std::cout << '\n';
}

std::vector<BackendChoice> with_reference() {
  std::vector<BackendChoice> choices = every_backend();
  choices.push_back({.name = "reference"});
  return choices;
}

using SeededModels = BackendTest;
KATYDID_ON_BACKENDS(SeededModels, with_reference());

TEST_P(SeededModels, AgreeWithTransformers) {
  const std::set<fs::path> files(fs::directory_iterator(repository_path("tests/oracle/expected/seeded")), {});
  ASSERT_FALSE(files.empty());
  const char* only = std::getenv("KATYDID_SEEDED");
  for (const fs::path& file : files) {
    if (only != nullptr && file.stem().string().find(only) == std::string::npos) continue;
    const TemporaryFolder folder;
    read_seeded_checkpoint(file).write(folder.path());
    check_agreement(GetParam(), folder.path(), file, kSlightlyWrongTheta);
  }
}

// The checkpoint may be large, so the CPU runs it once, at its fastest.
std::vector<BackendChoice> with_one_cpu() {
  std::vector<BackendChoice> choices = every_backend();
  std::erase_if(choices, [](const BackendChoice& choice) { return choice.cpu.has_value(); });
  choices.push_back({.name = "cpu", .cpu = CpuOptions{}});
  return choices;
}

using GivenCheckpoint = BackendTest;
KATYDID_ON_BACKENDS(GivenCheckpoint, with_one_cpu());

TEST_P(GivenCheckpoint, AgreesWithTransformers) {
  const char* folder = std::getenv("KATYDID_CHECKPOINT");
  const char* expected = std::getenv("KATYDID_EXPECTED");
  if (folder == nullptr) GTEST_SKIP() << "KATYDID_CHECKPOINT is not set; see docs/models.md";
  check_agreement(GetParam(), folder, expected != nullptr ? expected : fs::path(folder) / "expected.json",
                  kWrongTheta);
}

}  // namespace
}  // namespace katydid::testing
