#include "base/machine.h"

#include <gtest/gtest.h>

#include "tests/support/files.h"

namespace katydid {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

class Machine : public ::testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal:  8388608 kB\nMemFree: 1 kB\nMemAvailable:  4194304 kB\n");
  }

  void write(const std::string& name, const std::string& contents) const {
    std::filesystem::create_directories((folder_.path() / name).parent_path());
    folder_.write(name, contents);
  }

  std::string root() const { return folder_.path().string(); }

 private:
  testing::TemporaryFolder folder_;
};

TEST_F(Machine, WithoutLimitsTheWholeMachineIsUsable) {
  const int32_t cores = usable_cores(root());
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/a/memory.max", "max\n");
  EXPECT_EQ(usable_cores(root()), cores);
  EXPECT_EQ(host_memory(root()).total_bytes, 8192 * kMebibyte);
  EXPECT_EQ(host_memory(root()).available_bytes, 4096 * kMebibyte);
}

TEST_F(Machine, AnAncestorsLimitsApply) {
  write("proc/self/cgroup", "0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  write("sys/fs/cgroup/pod/memory.max", std::to_string(1000 * kMebibyte));
  write("sys/fs/cgroup/pod/memory.current", std::to_string(700 * kMebibyte));
  write("sys/fs/cgroup/pod/memory.stat", "anon 5\ninactive_file " + std::to_string(300 * kMebibyte) +
                                             "\nactive_file " + std::to_string(100 * kMebibyte) + "\n");
  EXPECT_EQ(usable_cores(root()), 1);
  EXPECT_EQ(host_memory(root()).total_bytes, 1000 * kMebibyte);
  EXPECT_EQ(host_memory(root()).available_bytes, 700 * kMebibyte);
}

TEST_F(Machine, AVersionOneContainerSeesOnlyItsOwnGroup) {
  const int32_t cores = usable_cores(root());
  write("proc/self/cgroup", "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_cores(root()), cores);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(usable_cores(root()), 1);

  write("sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(512 * kMebibyte));
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", std::to_string(600 * kMebibyte));
  EXPECT_EQ(host_memory(root()).total_bytes, 512 * kMebibyte);
  EXPECT_EQ(host_memory(root()).available_bytes, 0U);
}

}  // namespace
}  // namespace katydid
