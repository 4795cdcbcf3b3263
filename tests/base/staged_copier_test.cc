#include "base/staged_copier.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>

#include "base/random.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

constexpr int32_t kBuffers = 3;
constexpr size_t kBufferBytes = 200'000;

// Fetches nothing until it is waited for, so a buffer that is filled too early spoils the result.
class LazyDevice final : public StagingBuffers {
 public:
  void* acquire(int32_t buffer) override {
    while (std::ranges::find(queue_, buffer, &Copy::buffer) != queue_.end()) fetch_one();
    return buffers_[buffer].data();
  }

  void send(int32_t buffer, void* destination, size_t bytes) override {
    ASSERT_LE(bytes, kBufferBytes);
    queue_.push_back({buffer, destination, bytes});
  }

  // Returns how many copies were still to be made.
  size_t finish() {
    const size_t waiting = queue_.size();
    while (!queue_.empty()) fetch_one();
    return waiting;
  }

 private:
  struct Copy {
    int32_t buffer;
    void* destination;
    size_t bytes;
  };

  void fetch_one() {
    std::memcpy(queue_.front().destination, buffers_[queue_.front().buffer].data(), queue_.front().bytes);
    queue_.pop_front();
  }

  std::vector<std::string> buffers_{kBuffers, std::string(kBufferBytes, '\0')};
  std::deque<Copy> queue_;
};

class StagedCopierTest : public ::testing::Test {
 protected:
  StagedCopierTest() {
    for (size_t i = 0; i < contents_.size(); ++i) contents_[i] = static_cast<char>(random_bits(1, i));
    folder_.write("weights", contents_);
    file_.descriptor = open((folder_.path() / "weights").c_str(), O_RDWR);
  }
  ~StagedCopierTest() override { close(file_.descriptor); }

  TemporaryFolder folder_;
  std::string contents_ = std::string(2'000'000, '\0');
  // Stands for the file's mapping, and holds none of its bytes.
  std::vector<std::byte> untouched_{contents_.size()};
  Mapping file_{untouched_.data()};
  LazyDevice device_;
  StagedCopier copier_{device_, kBuffers, kBufferBytes, 3};
};

TEST_F(StagedCopierTest, CopiesPiecesOfAnySizeFromMemoryAndFromAFile) {
  for (const bool from_file : {false, true}) {
    std::string arrived(contents_.size(), '\0');
    size_t done = 0;
    for (const size_t bytes : {size_t{1}, size_t{0}, size_t{65'537}, kBufferBytes, kBufferBytes + 1,
                               5 * kBufferBytes - 1, size_t{7}}) {
      if (from_file) {
        copier_.copy(&arrived[done], file_.start + done, bytes, file_);
      } else {
        std::string source = contents_.substr(done, bytes);
        copier_.copy(&arrived[done], source.data(), bytes);
        std::ranges::fill(source, 'x');
      }
      done += bytes;
    }
    EXPECT_EQ(device_.finish(), kBuffers) << "no copy waits for the device unless it needs a buffer";
    EXPECT_TRUE(arrived == contents_.substr(0, done) + std::string(contents_.size() - done, '\0'));
  }
}

TEST_F(StagedCopierTest, ClosesTheGapsBetweenRuns) {
  for (const ByteRuns& runs : {ByteRuns{1, 5, 9}, ByteRuns{7000, 100, 270}, ByteRuns{150, 3000, 12'000},
                               ByteRuns{3, kBufferBytes + 1, 500'000}, ByteRuns{900, 300, 300}}) {
    std::string expected;
    for (size_t run = 0; run < runs.count; ++run)
      expected += contents_.substr(3 + run * runs.stride, runs.bytes);
    std::string from_file(expected.size(), '\0');
    std::string from_memory = from_file;
    copier_.copy(from_file.data(), file_.start + 3, runs, file_);
    copier_.copy(from_memory.data(), &contents_[3], runs);
    device_.finish();
    EXPECT_TRUE(from_file == expected && from_memory == expected) << runs.bytes;
  }
}

TEST_F(StagedCopierTest, NamesAFileThatHasShrunk) {
  ASSERT_EQ(ftruncate(file_.descriptor, 300'000), 0);
  std::string arrived(contents_.size(), '\0');
  EXPECT_FAILS_WITH(copier_.copy(arrived.data(), file_.start, arrived.size(), file_),
                    "weights: it has shrunk");
}

}  // namespace
}  // namespace katydid::testing
