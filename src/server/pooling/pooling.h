#pragma once

#include "server/protocol.h"

// The routes of models that give a vector for each input, and generate nothing.
namespace katydid::server::pooling {

extern const Protocol kEmbeddings;  // OpenAI's
extern const Protocol kEncode;      // SGLang's
extern const Protocol kRerank;

}  // namespace katydid::server::pooling
