#include "parallel/mpi.h"

#include <array>
#include <climits>
#include <cstdlib>
#include <type_traits>

#include "base/error.h"
#include "base/shared_library.h"

namespace katydid {
namespace {

// The two families' binary interfaces differ in their handles: Open MPI's are the addresses of objects that
// it exports, and MPICH's are fixed numbers.
using OpenMpiHandle = void*;
using MpichHandle = int;

constexpr int kThreadSerialized = 2;
using Status = std::array<int64_t, 8>;  // roomier than either's, and read only through MPI

template <typename Handle>
class LoadedMpi final : public Mpi {
 public:
  explicit LoadedMpi(const SharedLibrary& library) {
    Handle errors_return{};
    if constexpr (std::is_pointer_v<Handle>) {
      library.bind(world_, "ompi_mpi_comm_world");
      library.bind(byte_, "ompi_mpi_byte");
      library.bind(errors_return, "ompi_mpi_errors_return");
    } else {
      world_ = 0x44000000;
      byte_ = 0x4c00010d;
      errors_return = 0x54000001;
    }
    library.bind(error_string_, "MPI_Error_string");
    library.bind(send_, "MPI_Isend");
    library.bind(receive_, "MPI_Irecv");
    library.bind(test_, "MPI_Test");
    library.bind(probe_, "MPI_Iprobe");
    library.bind(get_count_, "MPI_Get_count");
    library.bind(finalize_, "MPI_Finalize");

    const auto call = [&]<typename... Arguments>(const char* name, Arguments... arguments) {
      int (*function)(Arguments...) = nullptr;
      library.bind(function, name);
      check(function(arguments...));
    };
    int provided = 0;
    call("MPI_Init_thread", static_cast<int*>(nullptr), static_cast<char***>(nullptr), kThreadSerialized,
         &provided);
    if (provided < kThreadSerialized) fail("this MPI library was built without support for threads");
    call("MPI_Comm_set_errhandler", world_, errors_return);
    call("MPI_Comm_rank", world_, &rank_);
    call("MPI_Comm_size", world_, &size_);
  }

  int32_t rank() const override { return rank_; }
  int32_t size() const override { return size_; }

  Request start_sending(std::span<const std::byte> bytes, int32_t to, int32_t tag) override {
    if (bytes.size() > INT_MAX) {
      fail("a message of {} is too large for MPI; lower --chunked-prefill-size",
           formatted_bytes(bytes.size()));
    }
    Handle handle{};
    check(send_(bytes.data(), static_cast<int>(bytes.size()), byte_, to, tag, world_, &handle));
    return request_of(handle);
  }

  Request start_receiving(std::span<std::byte> bytes, int32_t from, int32_t tag) override {
    Handle handle{};
    check(receive_(bytes.data(), static_cast<int>(bytes.size()), byte_, from, tag, world_, &handle));
    return request_of(handle);
  }

  bool completed(Request request) override {
    Handle handle = handle_of(request);
    int done = 0;
    Status status{};
    check(test_(&handle, &done, &status));
    return done != 0;
  }

  std::optional<size_t> probe(int32_t from, int32_t tag) override {
    int found = 0;
    Status status{};
    // A probe may take a message in only after it has looked.
    for (int look = 0; look < 2 && found == 0; ++look) check(probe_(from, tag, world_, &found, &status));
    if (found == 0) return std::nullopt;
    int count = 0;
    check(get_count_(&status, byte_, &count));
    return count;
  }

  void finalize() override { check(finalize_()); }

 private:
  static Request request_of(Handle handle) {
    if constexpr (std::is_pointer_v<Handle>) {
      return reinterpret_cast<Request>(handle);
    } else {
      return handle;
    }
  }

  static Handle handle_of(Request request) {
    if constexpr (std::is_pointer_v<Handle>) {
      return reinterpret_cast<Handle>(request);  // NOLINT(performance-no-int-to-ptr): it was one before
    } else {
      return static_cast<Handle>(request);
    }
  }

  void check(int code) const {
    if (code == 0) return;
    std::array<char, 2048> text{};
    int length = 0;
    error_string_(code, text.data(), &length);
    fail("MPI failed: {}", text.data());
  }

  Handle world_{};
  Handle byte_{};
  int rank_ = 0;
  int size_ = 0;
  int (*error_string_)(int, char*, int*) = nullptr;
  int (*send_)(const void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*receive_)(void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*test_)(Handle*, int*, Status*) = nullptr;
  int (*probe_)(int, int, Handle, int*, Status*) = nullptr;
  int (*get_count_)(const Status*, Handle, int*) = nullptr;
  int (*finalize_)() = nullptr;
};

constexpr const char* kOpenMpiLibrary = "libmpi.so.40";
// Intel's, Cray's and MVAPICH keep to MPICH's interface, under the second name.
constexpr std::array kMpichLibraries = {"libmpich.so.12", "libmpi.so.12"};

std::unique_ptr<Mpi> start_open_mpi() {
  // How to wait is for our caller to choose.
  setenv("OMPI_MCA_mpi_yield_when_idle", "0", /*replace=*/0);
  const SharedLibrary library{kOpenMpiLibrary};
  return library.loaded() ? std::make_unique<LoadedMpi<OpenMpiHandle>>(library) : nullptr;
}

std::unique_ptr<Mpi> start_mpich() {
  const SharedLibrary library{kMpichLibraries[0], kMpichLibraries[1]};
  return library.loaded() ? std::make_unique<LoadedMpi<MpichHandle>>(library) : nullptr;
}

}  // namespace

std::unique_ptr<Mpi> start_mpi(const Launcher& launcher) {
  const bool under_slurm = launcher.kind == Launcher::Kind::kSlurm;
  std::unique_ptr<Mpi> mpi = launcher.prefers_mpich ? start_mpich() : start_open_mpi();
  if (!mpi && under_slurm) mpi = launcher.prefers_mpich ? start_open_mpi() : start_mpich();
  if (!mpi) {
    fail(
        "{} started {} processes, but MPI's library ({}) cannot be loaded; add its folder to LD_LIBRARY_PATH",
        launcher.name(), launcher.processes,
        launcher.prefers_mpich ? formatted("{} or {}", kMpichLibraries[0], kMpichLibraries[1])
                               : kOpenMpiLibrary);
  }
  if (mpi->size() != launcher.processes) {
    fail("{} started {} processes, but MPI sees {}; {}", launcher.name(), launcher.processes, mpi->size(),
         under_slurm ? "give srun the --mpi that suits the library, such as pmix or pmi2"
                     : "the library that was found is not this launcher's");
  }
  return mpi;
}

}  // namespace katydid
