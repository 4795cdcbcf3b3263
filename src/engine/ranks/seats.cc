#include "engine/ranks/seats.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "engine/ranks/layout.h"
#include "parallel/processes.h"

namespace katydid {
namespace {

// The processes on this machine. Each count includes this one.
struct Neighbours {
  int32_t all = 1;
  int32_t on_same_cores = 1;
  int32_t on_same_gpus = 1;
  int32_t earlier_on_same_gpus = 0;
};

std::string allowed_cores() {
  std::array<cpu_set_t, 8> mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  return {reinterpret_cast<const char*>(mask.data()), sizeof mask};
}

Neighbours find_neighbours(Processes& processes, int32_t gpus_needed) {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string gpus = listed != nullptr ? listed : "";
  // Slurm may give each task GPUs of its own, and number them all from 0.
  const bool own_gpus = std::getenv("SLURM_STEP_GPUS") != nullptr && !gpus.empty() &&
                        std::ranges::count(gpus, ',') + 1 == gpus_needed;
  const std::string cores = allowed_cores();
  std::vector<Message> all = processes.gather(make_message(cores, gpus));
  Neighbours neighbours;
  for (int32_t process = 0; process < processes.count(); ++process) {
    if (process == processes.index() || processes.hosts()[process] != processes.hosts()[processes.index()])
      continue;
    MessageReader reader(std::move(all[process]));
    ++neighbours.all;
    if (reader.next<std::string>() == cores) ++neighbours.on_same_cores;
    if (reader.next<std::string>() != gpus || own_gpus) continue;
    ++neighbours.on_same_gpus;
    if (process < processes.index()) ++neighbours.earlier_on_same_gpus;
  }
  return neighbours;
}

bool uses_gpus(const EngineOptions& options) {
  if (options.device == Device::kCpu) return false;
  // Whoever names a GPU does not want the CPU instead.
  if (options.device == Device::kCuda || options.gpu_index != 0) return true;
  const std::optional<std::string> obstacle = cuda_obstacle(options.gpu_index);
  if (obstacle) log_message(LogLevel::kInfo, "using the CPU: {}", *obstacle);
  return !obstacle;
}

}  // namespace

std::vector<Seat> choose_seats(const EngineOptions& options, int32_t first, int32_t count,
                               Processes* processes) {
  if (count > 1 && options.device != Device::kCpu) prepare_cuda_for_ranks();
  const Neighbours neighbours =
      processes != nullptr ? find_neighbours(*processes, count * options.gpu_step) : Neighbours();
  const bool on_gpu = uses_gpus(options);
  const int32_t threads = options.threads.value_or(usable_cores() / neighbours.on_same_cores);
  const int32_t gpu_sharers = options.gpu_step == 0 ? count * neighbours.on_same_gpus : 1;
  std::vector<Seat> seats(count);
  for (int32_t index = 0; index < count; ++index) {
    const int32_t place = neighbours.earlier_on_same_gpus * count + index;
    seats[index] = {.placement = {layout_of(options), (first + index) % options.tp_size},
                    .on_gpu = on_gpu,
                    .gpu_index = options.gpu_index + place * options.gpu_step,
                    .threads = std::max(threads / count, 1),
                    .sharers = on_gpu ? gpu_sharers : count * neighbours.all};
  }
  return seats;
}

std::unique_ptr<Backend> open_device(const EngineOptions& options, const Seat& seat) {
  if (!seat.on_gpu) return make_cpu_backend({.threads = seat.threads});
  if (const std::optional<std::string> obstacle = cuda_obstacle(seat.gpu_index)) {
    fail("cannot use --device cuda (GPU {}): {}{}", seat.gpu_index, *obstacle,
         seat.gpu_index == options.gpu_index ? "" : "; each rank of --tp-size and --dp-size needs a GPU");
  }
  CudaOptions cuda{
      .device_index = seat.gpu_index, .deterministic = options.deterministic, .sharers = seat.sharers};
  cuda.max_graph_batch = options.max_graph_batch.value_or(cuda.max_graph_batch);
  return make_cuda_backend(cuda);
}

}  // namespace katydid
