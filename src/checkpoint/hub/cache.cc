#include "checkpoint/hub/cache.h"

#include <sys/file.h>

#include <fstream>
#include <random>

#include "base/log.h"
#include "checkpoint/hub/content_check.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) return;
  fail("cannot create {}: {}; --download-dir or HF_HOME moves the cache", folder.string(), error.message());
}

// A name beside `path` to write under before renaming. Process ids repeat among containers that share a
// cache.
fs::path temporary_name(const fs::path& path) {
  return formatted("{}.{:08x}.tmp", path.string(), std::random_device()());
}

}  // namespace

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_commit(std::string_view revision) { return is_hexadecimal(revision, 40); }

ModelCache::ModelCache(const fs::path& root, std::string_view model) {
  std::string name = "models--";
  for (const char letter : model) name += letter == '/' ? "--" : std::string(1, letter);
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::string ModelCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_commit(commit) ? commit : "";
}

bool ModelCache::known_absent(std::string_view commit, std::string_view file) const {
  return is_file(folder_ / ".no_exist" / commit / file);
}

std::unique_ptr<Descriptor> ModelCache::lock_blob(std::string_view etag, std::string_view file) const {
  create_folder(folder_ / "blobs");
  create_folder(locks_);
  auto lock = std::make_unique<Descriptor>(locks_ / formatted("{}.lock", etag), O_RDWR | O_CREAT);
  // Where the file system has no locks, two writers put the same bytes at the same offsets.
  if (flock(lock->number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log_message(LogLevel::kInfo, "Waiting for another download of {}", file);
    while (flock(lock->number(), LOCK_EX) != 0 && errno == EINTR) continue;
  }
  return lock;
}

void ModelCache::link(std::string_view commit, std::string_view file, std::string_view etag) const {
  const fs::path path = snapshot(commit) / file;
  create_folder(path.parent_path());
  const fs::path temporary = temporary_name(path);
  std::error_code error;
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), temporary, error);
  if (error) fs::copy_file(blob(etag), temporary, error);  // a file system without links
  if (!error) fs::rename(temporary, path, error);
  if (!error) return;
  unlink(temporary.c_str());
  fail("cannot create {}: {}", path.string(), error.message());
}

void ModelCache::note_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path path = folder_ / "refs" / revision;
  const fs::path temporary = temporary_name(path);
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  if (std::ofstream(temporary) << commit << std::flush) fs::rename(temporary, path, ignored);
  fs::remove(temporary, ignored);
}

void ModelCache::note_absent(std::string_view commit, std::string_view file) const {
  const fs::path path = folder_ / ".no_exist" / commit / file;
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  if (!is_file(path)) std::ofstream(path).close();
}

}  // namespace katydid
