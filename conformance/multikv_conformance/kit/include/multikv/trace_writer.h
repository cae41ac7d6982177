// Writes a trace for `multikv audit`.
//
//   multikv::trace::Writer log("trace.jsonl");
//   log(multikv::trace::Request{"a", prompt});
#pragma once

#include <fstream>
#include <memory>
#include <ostream>
#include <stdexcept>
#include <string>

#include "json.h"
#include "trace.h"

namespace multikv::trace {

// Each line is flushed, so a crash loses none. A line that cannot be written throws.
// Copies share the stream, so a Writer is a Log. It takes no lock.
class Writer {
 public:
  explicit Writer(std::ostream& stream) : name_("the trace's stream"), stream_(&stream) {}
  explicit Writer(const std::string& path)
      : name_(path), file_(std::make_shared<std::ofstream>(path)), stream_(file_.get()) {
    require_good();
  }

  void operator()(const Line& line) const {
    *stream_ << line_of(encode(line)) << std::endl;
    require_good();
  }

 private:
  std::string name_;
  std::shared_ptr<std::ofstream> file_;
  std::ostream* stream_;

  void require_good() const {
    if (!*stream_) throw std::runtime_error(name_ + ": cannot be written");
  }
};

}  // namespace multikv::trace
