// Lets pytest drive src/checkpoint:
//   checkpoint-probe resolve MODEL REVISION weights|checked|text DOWNLOAD_DIR   prints the folder
//   checkpoint-probe tensors FOLDER                                             prints names, dtypes and
//   bytes

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"

namespace katydid {
namespace {

void print_tensors(const std::string& folder) {
  Safetensors tensors(folder);
  for (const std::string& name : tensors.names()) {
    const StoredTensor& tensor = tensors.read(name);
    std::string line = formatted("{} {} ", name, tensor.dtype);
    for (size_t index = 0; index < tensor.bytes; ++index) {
      line += formatted("{:02x}", static_cast<int>(tensor.data[index]));
    }
    std::puts(line.c_str());
  }
}

void probe(const std::vector<std::string>& words) {
  if (words.size() == 5 && words[0] == "resolve") {
    const auto check = [](const std::filesystem::path& folder) {
      read_quantization(read_model_config(folder, ""), folder, "");
    };
    CheckpointRequest request{words[1], words[2], words[3] != "text", words[4]};
    if (words[3] == "checked") request.check_before_weights = check;
    request.adapter = words[3] == "adapter";
    std::puts(resolve_checkpoint(request).c_str());
  } else if (words.size() == 2 && words[0] == "tensors") {
    print_tensors(words[1]);
  } else {
    fail("unknown command");
  }
}

}  // namespace
}  // namespace katydid

int main(int count, char** arguments) {
  try {
    katydid::probe({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
