#include "ops/weight.h"

namespace katydid {

Weight::~Weight() = default;

}  // namespace katydid
