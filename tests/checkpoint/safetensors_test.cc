#include "checkpoint/safetensors.h"

#include <algorithm>
#include <fstream>

#include "base/format.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"
#include "tests/support/safetensors_writer.h"

namespace katydid {
namespace {

using ::testing::ElementsAre;
using testing::safetensors_bytes;
using testing::SafetensorsWriter;
using testing::TemporaryFolder;

std::string one_tensor(std::string_view name) {
  return SafetensorsWriter().add(name, DType::kFloat32, {1}, {1}).bytes();
}

TEST(Safetensors, ReadsFloatsAndListsTheRest) {
  const TemporaryFolder folder;
  SafetensorsWriter()
      .add_raw("mask", "BOOL", {1}, "\1")
      .add("brain", DType::kBFloat16, {1, 2}, {1, -2.5})
      .add("empty", DType::kFloat32, {0, 3}, {})
      .add("half", DType::kFloat16, {2}, {1, -2.5})
      .add("single", DType::kFloat32, {2}, {1, -2.5})
      .add_raw("step", "I64", {}, "12345678")
      .add_raw("novel", "Q3", {5}, "12")
      .write(folder.path() / "model.safetensors");
  Safetensors tensors(folder.path());
  for (const char* name : {"brain", "half", "single"}) {
    const StoredTensor& tensor = tensors.read(name);
    EXPECT_EQ(load_element(tensor.data, tensor.float_type(), 1), -2.5F) << name;
  }
  EXPECT_EQ(tensors.names().size(), 7);
  EXPECT_TRUE(tensors.contains("step"));
  EXPECT_THAT(tensors.unread(), ElementsAre("empty", "mask", "novel", "step"));
  tensors.read("brain").expect_shape({1, 2});
  EXPECT_FAILS_WITH(tensors.read("brain").expect_shape({2, 1}), "[1, 2], but config.json implies [2, 1]");
  EXPECT_FAILS_WITH(tensors.read("step").float_type(), "model.safetensors: tensor step is I64");
  EXPECT_FAILS_WITH(tensors.read("other"), "model.safetensors has no tensor other");
}

TEST(Safetensors, RefusesAFileCutAnywhere) {
  const TemporaryFolder folder;
  const std::string whole = one_tensor("a");
  for (size_t size = 0; size < whole.size(); ++size) {
    folder.write("model.safetensors", whole.substr(0, size));
    EXPECT_FAILS_WITH(Safetensors{folder.path()}, "model.safetensors is cut off") << size;
  }
}

TEST(Safetensors, RefusesInconsistentFiles) {
  const auto entry = [](std::string_view name, std::string_view shape, std::string_view offsets) {
    return formatted(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":{}}})", name, shape, offsets);
  };
  const auto file = [](const std::string& entries) {
    return safetensors_bytes("{" + entries + "}", "12345678");
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"<!DOCTYPE html><html></html>", "is not a safetensors file"},
      {std::string(64, '\0'), "is not a safetensors file"},
      {safetensors_bytes("[]", ""), "is not a safetensors file"},
      {safetensors_bytes("{\"a\"", ""), "is not valid JSON"},
      {file(R"("a":3)"), "tensor a has no dtype"},
      {file(entry("a", "2", "[0,8]")), "shape of tensor a"},
      {file(entry("a", "[-1,-2]", "[0,8]")), "shape of tensor a"},
      {file(entry("a", "[2]", "[0,18446744073709551615]")), "data_offsets of tensor a"},
      {file(entry("a", "[2]", "[8,0]")), "data_offsets of tensor a"},
      {file(entry("a", "[2]", "[8]")), "data_offsets of tensor a"},
      {file(entry("a", "[3]", "[0,8]")), "does not fit F32 [3]"},
      {file(entry("a", "[4611686018427387906]", "[0,8]")), "does not fit"},
      {file(entry("a", "[2]", "[0,8]") + "," + entry("b", "[1]", "[4,8]")), "tensors a and b overlap"},
      {file(entry("a", "[1]", "[4,8]")), "unclaimed bytes before tensor a"},
      {file(entry("a", "[1]", "[0,4]")), "4 bytes after its last tensor"},
  };
  const TemporaryFolder folder;
  for (const auto& [bytes, message] : cases) {
    const std::string path = folder.write("model.safetensors", bytes);
    EXPECT_FAILS_WITH(Safetensors{folder.path()}, message);
    EXPECT_FAILS_WITH(Safetensors{folder.path()}, path);
  }
}

TEST(Safetensors, FollowsTheIndex) {
  const TemporaryFolder folder;
  const auto open = [&](std::string_view weight_map) {
    folder.write("model.safetensors.index.json", formatted(R"({{"weight_map":{{{}}}}})", weight_map));
    return Safetensors(folder.path());
  };
  folder.write("1.safetensors", one_tensor("a"));
  folder.write("2.safetensors", one_tensor("b"));
  folder.write("3.safetensors", one_tensor("a"));
  EXPECT_THAT(open(R"("a":"1.safetensors","b":"2.safetensors")").names(), ElementsAre("a", "b"));
  EXPECT_FAILS_WITH(open(R"("a":"2.safetensors")"), "2.safetensors lacks tensor a");
  EXPECT_FAILS_WITH(open(R"("a":"4.safetensors")"), "4.safetensors: No such file");
  EXPECT_FAILS_WITH(open(R"("a":"1.safetensors","c":"3.safetensors")"), "tensor a is in both");
  EXPECT_FAILS_WITH(open(R"("a":)"), "index.json is not valid JSON");
  for (const char* weight_map : {"", R"("a":1)", R"("a":"")", R"("a":"../1")", R"("a":"/1")"}) {
    EXPECT_FAILS_WITH(open(weight_map), "index.json: weight_map must");
  }
}

TEST(Safetensors, SaysWhatACheckpointHasInstead) {
  for (const char* name : {"pytorch_model.bin", "model-Q4_K_M.gguf", "model-00001-of-00002.safetensors"}) {
    const TemporaryFolder folder;
    EXPECT_FAILS_WITH(Safetensors{folder.path()}, "has no model.safetensors");
    folder.write(name, "weights");
    EXPECT_FAILS_WITH(Safetensors{folder.path()}, name);
  }
}

int64_t resident_kibibytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmRSS:") continue;
  int64_t amount = 0;
  status >> amount;
  return amount;
}

TEST(Safetensors, ReleasedTensorLeavesTheResidentSetAndStaysReadable) {
  constexpr int64_t kBytes = 16 << 20;
  const TemporaryFolder folder;
  SafetensorsWriter()
      .add_raw("a", "U8", {kBytes}, std::string(kBytes, '\7'))
      .write(folder.path() / "model.safetensors");
  Safetensors tensors(folder.path());
  const StoredTensor& tensor = tensors.read("a");
  const auto intact = [&] { return std::count(tensor.data, tensor.data + kBytes, std::byte{7}) == kBytes; };
  ASSERT_TRUE(intact());
  const int64_t before = resident_kibibytes();
  Safetensors::release(tensor);
  EXPECT_GT((before - resident_kibibytes()) * 1024, kBytes / 2);
  EXPECT_TRUE(intact());
}

}  // namespace
}  // namespace katydid
