#pragma once

#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/settings.h"

namespace katydid {

// Adds to a commit's snapshot those of `files` that it lacks, several at a time. A file appears there only
// once it is whole and checked, and one that was interrupted goes on from where it stopped.
void download_files(const HubSettings& settings, const ModelCache& cache, const std::string& model,
                    const std::string& commit, std::vector<std::string> files);

}  // namespace katydid
