// Input: a header, its data, and optionally an index and the header of a second shard over the same data. An
// input of one section is a whole file.

#include <algorithm>
#include <optional>

#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "tests/fuzz/harness.h"
#include "tests/support/files.h"
#include "tests/support/safetensors_writer.h"

namespace katydid::fuzz {
namespace {

// The library's own builder is the judge of ours.
void check_json(std::string_view text) {
  Json ours;
  if (!accepts([&] { ours = parse_json(text, "the header"); })) return;
  require(ours == Json::parse(text), "parse_json reads what the library reads");
}

void check_tensor(const StoredTensor& tensor, const Json& entry, std::string_view data) {
  const auto start = entry.at("data_offsets").at(0).get<size_t>();
  const auto end = entry.at("data_offsets").at(1).get<size_t>();
  require(start <= end && end <= data.size(), "a tensor lies inside its file");
  require(std::string_view(reinterpret_cast<const char*>(tensor.data), tensor.bytes) ==
              data.substr(start, end - start),
          "a tensor has the bytes that its header gives it");
  require(entry.at("shape") == Json(tensor.shape), "a tensor has the shape that its header gives it");
  accepts([&] {
    auto bytes = static_cast<double>(size_of(tensor.float_type()));
    if (std::count(tensor.shape.begin(), tensor.shape.end(), 0) > 0) bytes = 0;
    for (const int64_t extent : tensor.shape) bytes *= static_cast<double>(extent);
    require(bytes == static_cast<double>(tensor.bytes), "a weight's shape accounts for its bytes");
  });
  Safetensors::release(tensor);
}

}  // namespace

void test_input(std::string_view input) {
  const TimeLimit limit(1);
  const std::vector<std::string_view> texts = sections(input, 4);
  const std::string_view data = texts[1];
  const bool framed = texts[0].size() < input.size();
  const bool sharded = !texts[2].empty();
  const testing::TemporaryFolder folder;
  const auto first = folder.write(sharded ? "a" : "model.safetensors",
                                  framed ? testing::safetensors_bytes(texts[0], data) : std::string(input));
  if (sharded) {
    folder.write("model.safetensors.index.json", texts[2]);
    folder.write("b", testing::safetensors_bytes(texts[3], data));
  }
  check_json(texts[0]);

  std::optional<Safetensors> checkpoint;
  if (!accepts([&] { checkpoint.emplace(folder.path()); }) || !framed) return;
  size_t total = 0;
  for (const std::string& name : checkpoint->names()) {
    const StoredTensor& tensor = checkpoint->read(name);
    const bool in_first = std::filesystem::equivalent(tensor.file, first);
    check_tensor(tensor, Json::parse(texts[in_first ? 0 : 3]).at(name), data);
    total += tensor.bytes;
  }
  require(total == data.size() || (sharded && total == 2 * data.size()), "the tensors cover the data");
  require(checkpoint->unread().empty(), "every tensor can be read by its name");
}

}  // namespace katydid::fuzz
