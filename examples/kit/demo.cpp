// The engine on its own, serving a few requests in a small pool and logging what it does.
//
//   ./demo trace.jsonl && multikv audit trace.jsonl

#include <multikv/trace_writer.h>

#include <iostream>

#include "scheduler.h"

int main(int argc, char** argv) try {
  multikv::trace::Writer log = argc > 1 ? multikv::trace::Writer(argv[1])
                                        : multikv::trace::Writer(std::cout);
  multikv::Plan plan;
  plan.num_blocks = 12;
  plan.groups = {{{"attention"}, "all", 4}, {{"recurrent"}, "state", 8}};
  plan.groups[1].num_blocks = 6;
  multikv::Options options;
  options.step_tokens = 16;
  options.prefix_caching = true;
  Scheduler scheduler(plan, options, 3, log);

  for (int64_t client = 0; client < 8; ++client) {
    Tokens prompt(10, client / 3);  // three clients share each system prompt
    prompt.push_back(100 + client);
    auto sample = [](size_t n) { return static_cast<int64_t>(200 + n); };
    scheduler.submit({"client-" + std::to_string(client), prompt, 14, sample});
    scheduler.step();
  }
  while (!scheduler.idle()) scheduler.step();
  log(multikv::trace::Idle{});
} catch (const std::exception& error) {
  std::cerr << "demo: " << error.what() << '\n';
  return 1;
}
