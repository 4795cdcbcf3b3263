#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "models/adapters/adapter_weights.h"
#include "models/parameters.h"

namespace katydid {

// One of the checkpoint's linear modules that AddLowRank can follow.
struct AdaptableModule {
  std::string name;
  int32_t outputs = 0;  // of the whole, however ranks divide it
  int32_t inputs = 0;
  bool targeted = false;  // so the slots have room for it
};

// The memory in which one rank keeps its share of a fixed number of adapters. It never moves, so recorded
// steps run with whatever is put there.
class AdapterSlots {
 public:
  // Sets Matrix::low_rank on those of the `adaptable` matrices that the room is for.
  AdapterSlots(const AdapterRoom& room, Parameters& parameters, std::span<const Matrix* const> adaptable);

  const AdapterRoom& room() const { return room_; }
  const Parameters& parameters() const { return parameters_; }
  // The same on every rank.
  const std::vector<AdaptableModule>& modules() const { return modules_; }
  // Their last names, as in "q_proj, k_proj".
  std::string kinds_of_module() const;

  // Until `allocate`, elements are taken to have two bytes.
  size_t bytes() const;
  void allocate(Backend& backend);
  // Waits for the steps that have been launched.
  void place(int32_t slot, const AdapterWeights& weights, Backend& backend) const;

 private:
  struct Part {
    size_t module = 0;
    Range inputs;
    std::vector<Range> outputs;
  };

  struct Product {
    AddLowRank op;  // with the widths of its tensors, and without their memory
    std::vector<Part> parts;
  };

  size_t module_of(const Source& source);
  Product product_of(const Matrix& matrix);
  void check_targets() const;
  size_t factor_bytes(const Product& product) const;
  size_t rank_bytes() const;

  AdapterRoom room_;
  const Parameters& parameters_;
  std::vector<AdaptableModule> modules_;
  std::deque<Product> products_;
  size_t element_bytes_ = 2;
  Buffer memory_{nullptr, nullptr};
};

}  // namespace katydid
