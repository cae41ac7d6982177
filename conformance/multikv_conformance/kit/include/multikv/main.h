// The whole kit, and a program's entry point.
#pragma once

#include "server.h"
#include "vectors.h"

namespace multikv {

// With no argument the program speaks the protocol. With one, it replays that file of vectors.
inline int main(int argc, char** argv, Engine engine) {
  if (argc < 2) return serve(std::move(engine));
  if (argc == 2) return replay(std::move(engine), argv[1]);
  std::cerr << "usage: " << argv[0] << " [VECTORS]\n";
  return 2;
}

}  // namespace multikv
