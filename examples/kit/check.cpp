// The glue between the engine and the suite. It translates, and decides nothing.
//
//   multikv check --exec ./check
//   ./check vectors.jsonl

#include <multikv/main.h>

#include "cache_index.h"
#include "scheduler.h"

namespace {

multikv::Index describe(const multikv::Topology& topology, const multikv::Plan& plan) {
  CacheIndex own(topology, plan);
  multikv::Index index;
  for (const auto& cache : own.caches())
    index.entries.push_back({cache.name, cache.group, cache.layer, cache.slot});
  index.size = own.caches().size();
  index.num_groups = own.num_groups();
  index.num_paged = own.num_paged();
  index.num_recurrent = own.num_recurrent();
  return index;
}

struct Driver : multikv::Scheduler {
  ::Scheduler own;

  Driver(const multikv::Setup& setup, multikv::trace::Log log)
      : own(setup.plan, setup.options, static_cast<size_t>(setup.serving.max_requests), log) {}

  void submit(const multikv::Submit& given) override {
    auto sample = [output = given.output](size_t n) { return output.at(n); };
    own.submit({given.request, given.prompt, given.output.size(), sample, given.stop, given.salt});
  }
  void abort(const std::string& request) override { own.abort(request); }
  void tick(const multikv::Tick&) override { own.step(); }
};

}  // namespace

int main(int argc, char** argv) {
  multikv::Engine engine;
  engine.hello.name = "small-engine";
  engine.hello.policies = {"published"};
  engine.hello.layouts = {"block"};
  engine.hello.abilities = {"salt"};
  engine.hello.limits = {"state_slots", "no_window",           "no_chunk",
                         "no_ring",     "no_num_paged_groups", "no_num_published_groups"};
  engine.index = describe;
  engine.scheduler = [](const multikv::Setup& setup, multikv::trace::Log log) {
    return std::make_unique<Driver>(setup, log);
  };
  return multikv::main(argc, argv, engine);
}
