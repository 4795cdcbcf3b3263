#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "katydid/error.h"

// Expects `statement` to throw an Error whose message contains `text`.
#define EXPECT_FAILS_WITH(statement, text) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<::katydid::Error>(::testing::HasSubstr(text)))
