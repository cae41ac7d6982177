#pragma once

#include <string>

// Thrown to answer a request with an error.
struct Refusal {
  std::string code, message;
};
