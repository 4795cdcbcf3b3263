// katydid._native, whose types python/katydid/_native.pyi gives.

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdio>
#include <iostream>

#include "checkpoint/hub/progress.h"
#include "cli/config_file.h"
#include "cli/engine_flags.h"
#include "cli/program.h"
#include "cli/serving_flags.h"
#include "python/native/host.h"
#include "python/native/ops/functions.h"
#include "python/native/routes.h"

namespace katydid::python {
namespace {

namespace nb = nanobind;

// Paths and arguments need not be UTF-8, so they cross as bytes.
std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

cli::Setting setting_of(const std::string& name, nb::handle value) {
  cli::Setting setting{.flag = "--" + name, .place = name};
  std::ranges::replace(setting.flag, '_', '-');
  if (nb::isinstance<bool>(value)) {
    setting.truth = nb::cast<bool>(value);
    setting.values = {*setting.truth ? "true" : "false"};
  } else {
    for (const nb::handle element : value) setting.values.push_back(text_of(nb::cast<nb::bytes>(element)));
  }
  return setting;
}

std::shared_ptr<Host> start(const nb::dict& arguments) {
  cli::EngineFlags flags;
  server::ServingOptions serving;
  cli::Command::read([&](cli::Command command) {
    cli::add_live_serving_flags(command, serving);
    cli::add_serving_flags(command, serving);
    flags.add_to(command);
    for (const auto& [key, value] : arguments) {
      const auto name = nb::cast<std::string>(key);
      if (command.set(setting_of(name, value))) continue;
      throw nb::type_error(("Engine() got an unexpected keyword argument '" + name + "'").c_str());
    }
  });
  const EngineOptions engine = flags.options();
  if (serving.model_name.empty()) serving.model_name = engine.model;
  return Host::start(engine, std::move(serving));
}

nb::list take_messages(Call& call) {
  nb::list messages;
  for (const Message& message : call.take()) {
    messages.append(nb::make_tuple(message.index, bytes_of(message.text), message.streamed, message.last));
  }
  return messages;
}

int run_program(const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> texts(arguments.size());
  std::ranges::transform(arguments, texts.begin(), text_of);
  const nb::gil_scoped_release release;
  const int status = cli::run_program(std::move(texts));
  std::cout.flush();
  std::fflush(stdout);
  return status;
}

// Python cannot say when an object is destroyed, and a bar ends its line only then.
struct ProgressBar {
  ProgressBar(const std::string& label, uint64_t total) {
    progress.emplace(label, 0, total, true, "prompts");
  }

  std::optional<Progress> progress;
};

void define(nb::module_& module) {
  // A daemon thread may still hold our objects when the interpreter ends.
  nb::set_leak_warnings(false);
  module.attr("version") = KATYDID_VERSION;
  module.attr("PHASE_NUMBER") = Host::kPhaseNumber;
  module.def("run_program", run_program);
  module.def("start", start);
  define_ops(module);

  nb::class_<Call>(module, "Call").def("take", take_messages);

  nb::class_<Host>(module, "Host")
      .def("descriptor", [](Host& host) { return host.doorbell().descriptor(); })
      .def("take_numbers", [](Host& host) { return host.doorbell().take(); })
      .def("is_loading", [](Host& host) { return host.phase() == Host::Phase::kLoading; })
      .def("has_stopped", [](Host& host) { return host.phase() == Host::Phase::kStopped; })
      .def("failure", [](Host& host) { return bytes_of(host.failure()); })
      .def("open",
           [](Host& host, const std::string& route, std::vector<std::string> bodies, uint64_t number) {
             return host.open(strict_protocol(route), std::move(bodies), number);
           })
      .def("hang_up", &Host::hang_up)
      .def("stop", &Host::stop);

  nb::class_<ProgressBar>(module, "ProgressBar")
      .def(nb::init<const std::string&, uint64_t>())
      .def("advance", [](ProgressBar& bar, int64_t count) { bar.progress.value().advance(count); })
      .def("close", [](ProgressBar& bar) { bar.progress.reset(); });
}

}  // namespace
}  // namespace katydid::python

NB_MODULE(_native, module) { katydid::python::define(module); }  // NOLINT
