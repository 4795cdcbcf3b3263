#include "checkpoint/hub/download.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include "base/interruption.h"
#include "base/log.h"
#include "checkpoint/hub/client.h"
#include "checkpoint/hub/content_check.h"
#include "checkpoint/hub/progress.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

constexpr size_t kConnections = 4;
constexpr int kTries = 7;  // about 16 seconds of pauses

uint64_t size_or_zero(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

fs::path partial_path(const fs::path& blob) { return blob.string() + ".incomplete"; }

// A blob on its way into the cache, whose lock the caller holds.
class PartialBlob {
 public:
  // Takes up what an earlier run left. `counted` is how much of this file `progress` already includes.
  PartialBlob(const fs::path& blob, const RemoteFile& remote, Progress& progress, uint64_t counted)
      : blob_(blob), remote_(remote), progress_(progress), file_(partial_path(blob), O_RDWR | O_CREAT) {
    check_.emplace(remote.etag, remote.size);
    std::string block(1 << 20, '\0');
    for (ssize_t count = 0; (count = read(file_.number(), block.data(), block.size())) > 0; size_ += count) {
      check_->add({block.data(), static_cast<size_t>(count)});
    }
    progress_.advance(static_cast<int64_t>(size_ - counted));
    if (size_ > remote.size.value_or(0)) restart();
  }

  uint64_t size() const { return size_; }

  void write(uint64_t position, std::string_view bytes) {
    if (position == 0 && size_ > 0) restart();
    if (position != size_ || (remote_.size && size_ + bytes.size() > *remote_.size)) {
      fail("the server sent other bytes of {} than were asked for", remote_.name);
    }
    check_->add(bytes);
    while (!bytes.empty()) {
      const ssize_t count = pwrite(file_.number(), bytes.data(), bytes.size(), static_cast<off_t>(size_));
      if (count < 0) refuse_write();
      bytes.remove_prefix(count);
      size_ += count;
      progress_.advance(count);
    }
  }

  // Moves the file into place if it has the right content, and otherwise empties it.
  bool commit() {
    if (!check_->matches()) {
      restart();
      return false;
    }
    if (fsync(file_.number()) != 0) refuse_write();
    if (rename(partial_path(blob_).c_str(), blob_.c_str()) != 0 && !is_file(blob_)) refuse_write();
    return true;
  }

 private:
  void restart() {
    if (ftruncate(file_.number(), 0) != 0) refuse_write();
    progress_.advance(-static_cast<int64_t>(std::exchange(size_, 0)));
    check_.emplace(remote_.etag, remote_.size);
  }

  [[noreturn]] void refuse_write() const {
    const char* reason = std::strerror(errno);
    fail("cannot write {} to {}: {}; make room, or move the cache with --download-dir or HF_HOME",
         remote_.name, blob_.parent_path().string(), reason);
  }

  fs::path blob_;
  const RemoteFile& remote_;
  Progress& progress_;
  Descriptor file_;
  std::optional<ContentCheck> check_;
  uint64_t size_ = 0;
};

class Download {
 public:
  Download(const HubSettings& settings, const ModelCache& cache, const std::string& model,
           const std::string& commit)
      : settings_(settings), cache_(cache), model_(model), commit_(commit) {}

  void run(const std::vector<std::string>& names) {
    std::vector<RemoteFile> files(names.size());
    in_parallel(files.size(), [&](HubClient& client, size_t index) {
      with_retries(kTries, [&] { files[index] = client.describe(commit_, names[index]); });
    });

    std::vector<uint64_t> present;
    uint64_t done = 0;
    uint64_t total = 0;
    for (const RemoteFile& file : files) {
      const fs::path blob = cache_.blob(file.etag);
      present.push_back(
          std::min(size_or_zero(is_file(blob) ? blob : partial_path(blob)), file.size.value_or(0)));
      done += present.back();
      total += file.size.value_or(0);
    }
    check_space(total - done);
    if (done < total) {
      log_message(LogLevel::kInfo, "Downloading {} of {} to {}", formatted_bytes(total - done), model_,
                  settings_.cache.string());
    }
    Progress progress(model_, done, total, settings_.show_progress);
    in_parallel(files.size(), [&](HubClient& client, size_t index) {
      fetch_blob(client, files[index], progress, present[index]);
      cache_.link(commit_, files[index].name, files[index].etag);
    });
  }

 private:
  // The first failure stops the other threads and is thrown.
  void in_parallel(size_t count, const std::function<void(HubClient&, size_t)>& task) {
    std::atomic<size_t> next = 0;
    std::exception_ptr failure;
    const auto work = [&, token = interruption] {
      interruption = token;
      try {
        HubClient client(settings_, model_);
        for (size_t index = next++; index < count && !stopped_; index = next++) task(client, index);
      } catch (...) {
        if (!stopped_.exchange(true)) failure = std::current_exception();
      }
    };
    std::vector<std::jthread> threads(std::min(count, kConnections));
    for (std::jthread& thread : threads) thread = std::jthread(work);
    threads.clear();
    if (failure) std::rethrow_exception(failure);
  }

  void check_space(uint64_t needed) const {
    fs::path folder = fs::absolute(cache_.blob(""));
    std::error_code error;
    while (!fs::exists(folder, error) && folder.has_relative_path()) folder = folder.parent_path();
    const fs::space_info space = fs::space(folder, error);
    // Some network file systems report no size at all.
    if (error || space.capacity == 0 || needed <= space.available) return;
    fail(
        "{} needs {} more on disk, but {} has {} free; make room, or move the cache with --download-dir or "
        "HF_HOME",
        model_, formatted_bytes(needed), settings_.cache.string(), formatted_bytes(space.available));
  }

  void fetch_blob(HubClient& client, const RemoteFile& file, Progress& progress, uint64_t counted) {
    const fs::path blob = cache_.blob(file.etag);
    const auto lock = cache_.lock_blob(file.etag, file.name);
    if (is_file(blob) && (!file.size || size_or_zero(blob) == file.size)) {
      progress.advance(static_cast<int64_t>(size_or_zero(blob) - counted));
      return;
    }
    PartialBlob partial(blob, file, progress, counted);
    // What an earlier run left may be what is wrong, so a mismatch earns one fresh start.
    for (int pass = 0; pass < 2; ++pass) {
      fill(client, file, partial);
      if (partial.commit()) return;
    }
    fail("{} of {} does not match its checksum, even after a second download", file.name, model_);
  }

  void fill(HubClient& client, const RemoteFile& file, PartialBlob& partial) {
    const auto receive = [&](uint64_t position, std::string_view bytes) {
      if (stopped_) fail("another file has failed");
      check_interruption();
      partial.write(position, bytes);
    };
    const auto attempt = [&] {
      if (stopped_) fail("another file has failed");
      if (partial.size() != file.size) client.read(commit_, file.name, partial.size(), receive);
      if (partial.size() < file.size.value_or(0)) {
        throw TransientError(formatted("the download of {} ended early", file.name));
      }
    };
    uint64_t furthest = partial.size();
    with_retries(kTries, attempt, [&] {
      return std::exchange(furthest, std::max(furthest, partial.size())) < partial.size();
    });
  }

  const HubSettings& settings_;
  const ModelCache& cache_;
  const std::string& model_;
  const std::string& commit_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace

void download_files(const HubSettings& settings, const ModelCache& cache, const std::string& model,
                    const std::string& commit, std::vector<std::string> files) {
  std::erase_if(files, [&](const std::string& file) { return is_file(cache.snapshot(commit) / file); });
  if (!files.empty()) Download(settings, cache, model, commit).run(files);
}

}  // namespace katydid
