// The ops that ranks issue together, and those that work on one rank's share.

#include <future>
#include <numeric>
#include <thread>

#include "parallel/thread_communicator.h"
#include "tests/backends/conformance.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

// Makes CUDA start more slowly, and so only if a test that has ranks is to run.
class ForRanks final : public ::testing::Environment {
  void SetUp() override {
    const ::testing::UnitTest& all = *::testing::UnitTest::GetInstance();
    for (int index = 0; index < all.total_test_suite_count(); ++index) {
      const ::testing::TestSuite& suite = *all.GetTestSuite(index);
      if (suite.should_run() && std::string_view(suite.name()).find("Rank") != std::string_view::npos)
        prepare_cuda_for_ranks();
    }
  }
};
const auto* const kForRanks = ::testing::AddGlobalTestEnvironment(new ForRanks);

// One rank's view of a test.
struct Rank {
  Backend& backend;
  Communicator& ranks;

  // On a shared GPU, no rank may take or free memory while another's step waits for it.
  void step(const Batch& batch, const Forward& forward) const {
    ranks.gather_from_all(0);
    backend.launch(batch, forward);
    backend.collect();
    ranks.gather_from_all(0);
  }
};

Matrix part_of(int32_t rank, int32_t rows, int32_t columns, uint64_t round = 0) {
  return random_matrix(rows, columns, 100 * round + rank, static_cast<float>(1 << (3 * rank)));
}

Matrix sum_of_parts(int32_t ranks, int32_t rows, int32_t columns, DType type, uint64_t round = 0) {
  Matrix sum = part_of(0, rows, columns, round);
  for (int32_t rank = 1; rank < ranks; ++rank) {
    const Matrix part = part_of(rank, rows, columns, round);
    for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += part.values[i];
  }
  for (float& value : sum.values)
    value = type == DType::kFloat32 ? value : widen_bfloat16(narrow_to_bfloat16(value));
  return sum;
}

Matrix columns_of(const Matrix& whole, int32_t first, int32_t count) {
  Matrix part{whole.rows, count};
  for (int64_t row = 0; row < whole.rows; ++row) {
    const float* start = &whole.values[row * whole.columns + first];
    part.values.insert(part.values.end(), start, start + count);
  }
  return part;
}

class RankOps : public BackendTest {
 protected:
  static void on_ranks(int32_t count, const std::function<void(const Rank&)>& body,
                       double patience = GetParam().cuda ? 15 : 120) {
    const auto communicators = make_thread_communicators(count, patience);
    BackendChoice choice = GetParam();
    if (choice.cuda) choice.cuda->sharers = count;
    std::vector<std::unique_ptr<Backend>> backends(count);
    Capacity capacity = plain_capacity(4, 4);
    capacity.reduced_size = 1 << 15;
    for (std::unique_ptr<Backend>& backend : backends) backend = choice.make();
    std::vector<std::future<void>> ends(count);
    for (int32_t rank = 0; rank < count; ++rank) {
      ends[rank] = std::async(std::launch::async, [&, rank] {
        try {
          backends[rank]->join(*communicators[rank]);
          backends[rank]->reserve(capacity);
          body({*backends[rank], *communicators[rank]});
        } catch (const Error& error) {
          communicators[rank]->abort(error.what());
          throw;
        }
      });
    }
    for (std::future<void>& end : ends) end.get();
  }
};

// The host's backends share their collectives, and a GPU has portable kernels alone for them.
std::vector<BackendChoice> one_of_each_kind() {
  return {cpu_backends().front(), {.name = "cuda", .cuda = CudaOptions{}}};
}
KATYDID_ON_BACKENDS(RankOps, one_of_each_kind());

TEST_P(RankOps, SumsAreInRankOrder) {
  for (const int32_t count : {2, 3, 5}) {
    on_ranks(count, [&](const Rank& rank) {
      for (const auto& [rows, columns] : {std::pair{1, 8}, {3, 7168}, {130, 4104}}) {
        Rig rig(rank.backend);
        const AllReduce op{rig.input(part_of(rank.ranks.rank(), rows, columns))};
        rank.step(plain_batch(1), [&](const StepShape& /*shape*/) { rank.backend.run(op); });
        EXPECT_TRUE(agrees(rig, op.rows, sum_of_parts(count, rows, columns, op.rows.type)));
      }
    });
  }
}

TEST_P(RankOps, APartialAddNormIsOneOfTheSum) {
  struct Case {
    int32_t rows;
    int32_t columns;
    bool usual;
  };
  on_ranks(4, [](const Rank& rank) {
    for (const Case& test :
         {Case{1, 7168, true}, {16, 200, true}, {5, 1032, false}, {70, 256, true}, {2, 8200, true}}) {
      Rig rig(rank.backend);
      const DType type = rank.backend.activation_type();
      const auto make = [&](const Matrix& pending) {
        const float* vector = rig.vector(random_matrix(1, test.columns, 8));
        return AddNorm{.pending = rig.input(pending),
                       .residual = rig.input(random_matrix(test.rows, test.columns, 9, 100)),
                       .kind = test.usual ? NormKind::kRootMeanSquare : NormKind::kLayer,
                       .gain = vector,
                       .bias = test.usual ? nullptr : vector,
                       .epsilon = 1e-5F,
                       .out = rig.output(test.rows, test.columns, test.rows == 1 ? DType::kFloat8 : type),
                       .pending_gain = test.usual ? nullptr : vector};
      };
      const AddNorm whole = make(sum_of_parts(4, test.rows, test.columns, type));
      AddNorm partial = make(part_of(rank.ranks.rank(), test.rows, test.columns));
      partial.partial = true;
      rank.step(plain_batch(1), [&](const StepShape& /*shape*/) {
        rank.backend.run(whole);
        rank.backend.run(partial);
      });
      EXPECT_TRUE(agrees(rig.read(partial.residual), rig.read(whole.residual))) << test.columns;
      EXPECT_TRUE(agrees(rig.read(partial.out), rig.read(whole.out))) << test.columns;
    }
  });
}

TEST_P(RankOps, SharesAreGatheredInOrder) {
  on_ranks(3, [](const Rank& rank) {
    for (const auto& [rows, share, columns] : {std::tuple{1, 7, 15}, {2, 128, 384}, {19, 5001, 14000}}) {
      const Matrix whole = random_matrix(rows, columns, 1);
      const int32_t first = rank.ranks.rank() * share;
      Rig rig(rank.backend);
      const AllGather op{
          rig.input(columns_of(whole, first, std::min(share, columns - first)), DType::kFloat32), share,
          rig.output(3 * rows, share, DType::kFloat32), rig.output(rows, columns, DType::kFloat32)};
      rank.step(plain_batch(1), [&](const StepShape& /*shape*/) { rank.backend.run(op); });
      EXPECT_TRUE(agrees(rig, op.out, whole));
    }
  });
}

// Sums of several sizes follow each other in a recorded step, and the ranks take turns at being late.
TEST_P(RankOps, RecordedSumsNeverMixRounds) {
  constexpr int32_t kColumns = 4096;
  on_ranks(4, [](const Rank& rank) {
    Rig rig(rank.backend);
    std::vector<Tensor> tensors;
    for (const int32_t rows : {1, 6, 2, 40, 1}) tensors.push_back(rig.output(rows, kColumns));
    const Forward forward = [&](const StepShape& /*shape*/) {
      for (const Tensor& tensor : tensors) rank.backend.run(AllReduce{tensor});
    };
    rank.backend.warm_up(forward);
    rank.ranks.gather_from_all(0);
    for (int32_t round = 0; round < 12; ++round) {
      for (size_t index = 0; index < tensors.size(); ++index) {
        std::vector<int32_t> order(tensors[index].rows);
        std::iota(order.begin(), order.end(), 0);
        rig.write(tensors[index],
                  part_of(rank.ranks.rank(), tensors[index].rows, kColumns, 5 * round + index), order);
      }
      if (round % 5 == rank.ranks.rank()) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      rig.step(decode_batch(1 + round % 3), forward);
      for (size_t index = 0; index < tensors.size(); ++index) {
        const Tensor& tensor = tensors[index];
        EXPECT_TRUE(
            agrees(rig, tensor, sum_of_parts(4, tensor.rows, kColumns, tensor.type, 5 * round + index)));
      }
    }
    rank.ranks.gather_from_all(0);
  });
}

// A CPU rank that waits for too long is the communicator's concern.
TEST_P(RankOps, NoRankWaitsForEverForALostOne) {
  const auto lose_one = [](bool says_so) {
    return [says_so](const Rank& rank) {
      Rig rig(rank.backend);
      const AllReduce op{rig.input(part_of(0, 2, 64))};
      if (rank.ranks.rank() != 1) {
        EXPECT_FAILS_WITH(rank.step(plain_batch(1), [&](const StepShape&) { rank.backend.run(op); }),
                          says_so ? "rank 1 is lost" : "waited");
      } else {
        rank.ranks.gather_from_all(0);
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        if (says_so) rank.ranks.abort("rank 1 is lost");
      }
      while (!rank.ranks.failure()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    };
  };
  on_ranks(3, lose_one(true));
  if (GetParam().cuda) on_ranks(3, lose_one(false), 2);
}

class Shares : public Conformance {};
KATYDID_ON_EVERY_BACKEND(Shares);

TEST_P(Shares, ATableHasZerosForOtherRanksTokens) {
  reserve(plain_capacity(5));
  const RandomWeight table({.part_rows = {20}, .columns = 72}, 1, 1);
  Batch batch = plain_batch(5);
  batch.tokens = {0, 29, 30, 49, 50};
  Matrix expected{5, 72};
  for (const int32_t token : batch.tokens) {
    for (int32_t column = 0; column < 72; ++column)
      expected.values.push_back(token >= 30 && token < 50 ? table.host().parts[0].element(token - 30, column)
                                                          : 0);
  }
  for (Backend* backend : {backend_.get(), reference_.get()}) {
    Rig rig(*backend);
    const Embed op{.table = rig.pack(table), .out = rig.output(5, 72), .first_token = 30};
    rig.run(batch, op);
    EXPECT_TRUE(agrees(rig, op.out, expected));
  }
}

TEST_P(Shares, RunsOfExpertsAddUpToTheWholeMixture) {
  constexpr int32_t kExperts = 144;
  constexpr int32_t kHidden = 64;
  reserve(plain_capacity(50));
  const RandomWeight gate_up({.part_rows = {32, 32}, .columns = kHidden, .gated = true, .experts = kExperts},
                             1, 0.2F);
  const RandomWeight down({.part_rows = {kHidden}, .columns = 32, .experts = kExperts}, 2, 0.2F);
  const auto run = [&](Backend& backend, int32_t rows, int32_t first, int32_t count) {
    Rig rig(backend);
    const auto pack = [&](HostWeight weight) {
      const auto parts = std::ssize(weight.parts) / kExperts;
      weight.parts = {weight.parts.begin() + first * parts, weight.parts.begin() + (first + count) * parts};
      weight.experts = count;
      return rig.pack(weight);
    };
    MixtureOfExperts op{.input = rig.input(random_matrix(rows, kHidden, 3)),
                        .router_logits = rig.input(random_matrix(rows, kExperts, 4), DType::kFloat32),
                        .routing = {.experts_per_token = 3, .normalize = true},
                        .gate_up = pack(gate_up.host()),
                        .down = pack(down.host()),
                        .out = rig.output(rows, kHidden),
                        .first_expert = first};
    op.scratch = rig.poisoned(std::max<size_t>(backend.scratch_bytes(op), 1));
    rig.run(plain_batch(rows), op);
    return rig.read(op.out);
  };
  for (const int32_t rows : {1, 9, 50}) {
    Matrix sum{rows, kHidden, std::vector<float>(size_t{1} * rows * kHidden)};
    for (int32_t first = 0; first < kExperts; first += 9) {
      const Matrix share = run(*backend_, rows, first, 9);
      for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += share.values[i];
    }
    EXPECT_TRUE(
        agrees(sum, run(*reference_, rows, 0, kExperts),
               {.of_row_peak = multiplies_in_bfloat16(*backend_) ? 3 * roundoff(DType::kBFloat16) : 1e-5}));
  }
}

TEST_P(Shares, RowsGoToTheirGroupAndBack) {
  Capacity capacity = plain_capacity(8, 8);
  capacity.attention_groups = 3;
  capacity.attention_group = 1;
  backend_->reserve(capacity);
  const Matrix rows = random_matrix(8, 24, 1);
  Rig rig(*backend_);
  const Tensor whole = rig.input(rows);
  const Tensor own = rig.output(8, 24);
  const Tensor back = rig.output(8, 24);
  const Forward forward = [&](const StepShape& shape) {
    const Tensor share = first_rows(own, shape.group_rows);
    backend_->run(
        CopyRows{.input = first_rows(whole, shape.token_rows), .out = share, .order = RowOrder::kToGroup});
    backend_->run(
        CopyRows{.input = share, .out = first_rows(back, shape.token_rows), .order = RowOrder::kFromGroup});
  };
  for (const bool recorded : {false, true}) {
    if (recorded) backend_->warm_up(forward);
    for (const std::vector<int32_t>& groups :
         {std::vector{0, 1, 2, 1, 0}, {2, 0}, {1, 1, 1, 1, 1, 1, 1, 0}, {1}}) {
      Batch batch = decode_batch(static_cast<int32_t>(groups.size()));
      std::vector<int32_t> order(groups.size());
      std::iota(order.begin(), order.end(), 0);
      Matrix expected = select_rows(rows, order);
      for (const int32_t row : order) {
        batch.sequences[row].group = groups[row];
        if (groups[row] != 1) std::fill_n(&expected.values[size_t{24} * row], 24, 0.0F);
      }
      rig.step(batch, forward);
      EXPECT_TRUE(agrees(select_rows(rig.read(back), order), expected)) << groups.size();
    }
  }
}

TEST_P(Shares, ColumnsAreCopiedInTheOrderGiven) {
  constexpr int32_t kColumns = 1048;
  backend_->reserve(plain_capacity(3));
  const Matrix input = random_matrix(3, kColumns, 1);
  const std::vector<int32_t> order = random_indices(kColumns, kColumns, 2);
  Matrix expected{3, kColumns};
  for (int32_t index = 0; index < 3 * kColumns; ++index)
    expected.values.push_back(input.values[index - index % kColumns + order[index % kColumns]]);
  Rig rig(*backend_);
  void* columns = rig.poisoned(sizeof(int32_t) * kColumns);
  backend_->upload(columns, order.data(), sizeof(int32_t) * kColumns);
  const CopyRows op{
      .input = rig.input(input), .out = rig.output(3, kColumns), .columns = static_cast<int32_t*>(columns)};
  rig.run(plain_batch(3), op);
  EXPECT_TRUE(agrees(rig, op.out, expected));
}

}  // namespace
}  // namespace katydid::testing
