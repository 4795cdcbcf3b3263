#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/descriptor.h"

namespace katydid {

// Follows links, and is false on any error.
bool is_file(const std::filesystem::path& path);

bool is_commit(std::string_view revision);

// One model's part of the cache, laid out as huggingface_hub does it:
//
//   models--owner--name/blobs/<etag>                 a file's content
//                       snapshots/<commit>/<file>    a link to its blob
//                       refs/<branch or tag>         a commit
//                       .no_exist/<commit>/<file>    says that the commit has no such file
//   .locks/models--owner--name/<etag>.lock           held while the blob is written
class ModelCache {
 public:
  ModelCache(const std::filesystem::path& root, std::string_view model);

  // Empty when the revision was never fetched.
  std::string commit_of(const std::string& revision) const;
  std::filesystem::path snapshot(std::string_view commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(std::string_view etag) const { return folder_ / "blobs" / etag; }
  bool known_absent(std::string_view commit, std::string_view file) const;

  // Waits for any other process that is writing the blob. The lock lasts as long as the result.
  std::unique_ptr<Descriptor> lock_blob(std::string_view etag, std::string_view file) const;
  void link(std::string_view commit, std::string_view file, std::string_view etag) const;

  // These two only spare later requests, so a read-only cache does not make them fail.
  void note_commit(const std::string& revision, const std::string& commit) const;
  void note_absent(std::string_view commit, std::string_view file) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace katydid
