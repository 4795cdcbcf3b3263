#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace katydid {

// One rank's link to the others that share a model. It moves host memory; a GPU's backend uses it to set up
// links of its own. All ranks make the same collective calls in the same order, each from one thread at a
// time. A call throws an Error once the group has failed, and fails the group if it waits too long.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int32_t rank() const = 0;
  virtual int32_t size() const = 0;
  // Whether every rank is a thread of this process, and so can use the others' addresses.
  virtual bool within_process() const = 0;
  // How long a rank may wait for the others within a step.
  virtual double patience_seconds() const = 0;

  // `all` gets every rank's `own`, which are of one size, in rank order.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;
  // Each value becomes its sum over the ranks, added in rank order.
  virtual void all_reduce(std::span<float> values) = 0;

  // These two are safe on any thread. The first reason given is the one that stays.
  virtual void abort(const std::string& reason) = 0;
  virtual std::optional<std::string> failure() const = 0;

  template <typename Plain>
  std::vector<Plain> gather_from_all(const Plain& own) {
    std::vector<Plain> all(size());
    all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
};

}  // namespace katydid
