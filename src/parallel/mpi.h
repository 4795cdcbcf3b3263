#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "parallel/launcher.h"

namespace katydid {

// The few calls of MPI that Katydid makes, all on MPI_COMM_WORLD and one at a time. Only the last waits for
// another process, since MPI's own waits have no limit and keep a core busy. They throw on MPI's errors.
class Mpi {
 public:
  using Request = intptr_t;

  virtual ~Mpi() = default;

  virtual int32_t rank() const = 0;
  virtual int32_t size() const = 0;

  // The memory must last until the request has `completed`, or until the last call of all.
  virtual Request start_sending(std::span<const std::byte> bytes, int32_t to, int32_t tag) = 0;
  virtual Request start_receiving(std::span<std::byte> bytes, int32_t from, int32_t tag) = 0;
  // Once this is true the request is gone.
  virtual bool completed(Request request) = 0;
  // The size of the next such message, if it has begun to arrive.
  virtual std::optional<size_t> probe(int32_t from, int32_t tag) = 0;
  virtual void finalize() = 0;
};

// Loads the launcher's library and initialises it, together with the other processes. Once in a process.
std::unique_ptr<Mpi> start_mpi(const Launcher& launcher);

}  // namespace katydid
