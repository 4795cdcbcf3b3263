#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <sstream>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "cli/config_file.h"

namespace katydid::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

bool declares(const CLI::App& app, const std::string& flag) {
  const std::vector<const CLI::App*> commands = app.get_subcommands(nullptr);
  return app.get_option_no_throw(flag) != nullptr ||
         std::any_of(commands.begin(), commands.end(),
                     [&](const CLI::App* command) { return declares(*command, flag); });
}

// Launch scripts write --max_model_len for --max-model-len, and vLLM's -tp for --tp. A value that only looks
// like a flag is left as it is.
void normalize_spellings(const CLI::App& app, std::vector<std::string>& arguments) {
  for (std::string& argument : arguments) {
    if (argument == "--") return;
    std::string name = argument.substr(0, argument.find('='));
    std::replace(name.begin(), name.end(), '_', '-');
    if (argument.starts_with("--") && declares(app, name)) argument.replace(0, name.size(), name);
    if (argument.starts_with("-") && (name == "-tp" || name == "-pp" || name == "-dp"))
      argument.insert(0, "-");
  }
}

bool is_switch(const CLI::Option& option) { return option.get_items_expected_max() == 0; }

// The flag that a setting gives, or null when it amounts to leaving one out.
CLI::Option* option_for(CLI::App& app, const Setting& setting) {
  if (setting.flag == "--config" || setting.flag == "--help") {
    fail("{}: {} belongs on the command line", setting.place, setting.flag);
  }
  CLI::Option* option = app.get_option_no_throw(setting.flag);
  if (setting.truth == false && (option == nullptr || is_switch(*option))) {
    return app.get_option_no_throw("--no-" + setting.flag.substr(2));
  }
  if (setting.values.empty()) {
    // An unset variable in a template must not leave the server open.
    if (setting.flag.ends_with("api-key")) fail("{}: {} is empty", setting.place, setting.flag);
    return nullptr;
  }
  if (option == nullptr) fail("{}: there is no flag {}", setting.place, setting.flag);
  if (setting.values.size() > 1 && !option->get_allow_extra_args())
    fail("{}: {} takes one value, not a list", setting.place, setting.flag);
  if (is_switch(*option) && !setting.truth) {
    fail("{}: {} must be true or false, not \"{}\"", setting.place, setting.flag, setting.values.front());
  }
  return option;
}

void give(CLI::Option& option, const Setting& setting) {
  for (const std::string& value : setting.values) option.add_result(is_switch(option) ? "true" : value);
}

void apply_config_file(CLI::App& app, const std::string& path) {
  std::vector<const CLI::Option*> typed(app.parse_order().begin(), app.parse_order().end());
  if (app.count("MODEL") > 0) typed.push_back(app.get_option("--model-path"));
  for (const Setting& setting : read_config_file(path)) {
    CLI::Option* option = option_for(app, setting);
    if (option == nullptr || std::find(typed.begin(), typed.end(), option) != typed.end()) continue;
    give(*option, setting);
  }
}

int report(const std::string& message, int status) {
  std::fprintf(stderr, "katydid: %s\n", message.c_str());
  return status;
}

void tell_ignored(const std::string& name) { log_message(LogLevel::kInfo, "{} has no effect here", name); }

int64_t multiplier(std::string_view suffix) {
  if (suffix.empty()) return 1;
  if (suffix == "k") return 1'000;
  if (suffix == "K") return 1 << 10;
  if (suffix == "m") return 1'000'000;
  return suffix == "M" ? 1 << 20 : 0;
}

}  // namespace

int64_t Argument::integer(int64_t least, int64_t most) const {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [suffix, error] = std::from_chars(text.data(), end, value);
  const int64_t factor = multiplier({suffix, end});
  if (error != std::errc() || factor == 0 || __builtin_mul_overflow(value, factor, &value) || value < least ||
      value > most) {
    fail("{} must be an integer from {} to {}, not \"{}\"", flag, least, most, text);
  }
  return value;
}

double Argument::number() const {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || rest != end || !std::isfinite(value)) {
    fail("{} must be a number, not \"{}\"", flag, text);
  }
  return value;
}

void Argument::require_one_of(const std::vector<std::string>& supported) const {
  if (std::find(supported.begin(), supported.end(), text) != supported.end()) return;
  std::string advice;
  for (const std::string& value : supported) advice += (advice.empty() ? "; use " : " or ") + value;
  fail("{} {} is not supported{}", flag, text, advice);
}

Command Command::add_command(const std::string& name, const std::string& description) {
  app_->require_subcommand(0, 1);
  return Command(app_->add_subcommand(name, description));
}

void Command::add_value(const std::string& names, const std::string& placeholder, const std::string& help,
                        Reader read) {
  std::string flag = names;
  std::replace(flag.begin(), flag.end(), ',', '/');
  const CLI::callback_t callback = [flag, read = std::move(read)](const CLI::results_t& values) {
    for (const std::string& value : values) read({flag, value});
    return true;
  };
  CLI::Option* option = app_->add_option(names, callback, help)->type_name(placeholder);
  if (names.starts_with('-')) {
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group(help.empty() ? "" : group_);
  }
}

void Command::add_values(const std::string& names, const std::string& placeholder, const std::string& help,
                         Reader read) {
  add_value(names, placeholder, help, std::move(read));
  app_->get_option(names.substr(0, names.find(',')))->expected(1, -1)->allow_extra_args();
}

void Command::add_text(const std::string& names, const std::string& placeholder, const std::string& help,
                       std::string& target) {
  add_value(names, placeholder, help, [&target](const Argument& argument) { target = argument.text; });
}

void Command::add_count(const std::string& names, const std::string& help, std::optional<int32_t>& target,
                        int32_t least) {
  add_value(names, "N", help,
            [&target, least](const Argument& argument) { target = argument.integer(least); });
}

void Command::add_counts(const std::string& names, const std::string& help, std::vector<int32_t>& target,
                         int32_t least) {
  add_value(names, "N,...", help, [&target, least](const Argument& list) {
    for (size_t start = 0; start <= list.text.size();) {
      const size_t end = std::min(list.text.find(',', start), list.text.size());
      const Argument one{list.flag, list.text.substr(start, end - start)};
      target.push_back(static_cast<int32_t>(one.integer(least)));
      start = end + 1;
    }
  });
}

void Command::add_switch(const std::string& names, const std::string& help, std::function<void()> set) {
  app_->add_flag_callback(names, std::move(set), help)->group(help.empty() ? "" : group_);
}

void Command::add_switch(const std::string& names, const std::string& help, bool& target, bool value) {
  add_switch(names, help, [&target, value] { target = value; });
}

void Command::add_ignored_switches(const std::string& names) {
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) add_switch(name, "", [name] { tell_ignored(name); });
}

void Command::add_ignored_values(const std::string& names) {
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    add_value(name, "", "", [](const Argument& value) { tell_ignored(value.flag); });
  }
}

void Command::add_config_flag() {
  add_value("--config", "FILE", "A YAML file of flags; those on the command line win",
            [app = app_](const Argument& value) { apply_config_file(*app, value.text); });
}

void Command::set_action(std::function<void()> action) { app_->callback(std::move(action)); }

std::vector<std::string> Command::arguments_without(const std::vector<std::string>& flags) const {
  std::vector<std::string> arguments;
  for (const CLI::Option* option : app_->get_options()) {
    const std::string flag = option->get_lnames().empty() ? "" : "--" + option->get_lnames().front();
    if (std::ranges::count(flags, flag) > 0) continue;
    for (const std::string& value : option->results()) {
      if (!flag.empty()) arguments.push_back(flag);
      if (!is_switch(*option)) arguments.push_back(value);
    }
  }
  return arguments;
}

void Command::read(const std::function<void(Command)>& declare) {
  CLI::App app;
  app.set_help_flag();
  declare(Command(&app));
  app.parse(std::vector<std::string>());
}

bool Command::set(const Setting& setting) {
  const bool negated = setting.truth == false && declares(*app_, "--no-" + setting.flag.substr(2));
  if (!declares(*app_, setting.flag) && !negated) return false;
  if (CLI::Option* option = option_for(*app_, setting)) give(*option, setting);
  return true;
}

int Command::run(std::vector<std::string> arguments, const std::function<void(Command)>& declare) {
  CLI::App app("Katydid serves large language models.", "katydid");
  app.set_version_flag("--version", std::string("katydid " KATYDID_VERSION));
  declare(Command(&app));
  normalize_spellings(app, arguments);
  std::reverse(arguments.begin(), arguments.end());
  try {
    app.parse(arguments);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return report(std::string(error.what()) + " (see --help)", kMisused);
  } catch (const std::bad_alloc&) {
    return report("out of memory", kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), kFailed);
  }
  const CLI::App* chosen = &app;
  while (!chosen->get_subcommands().empty()) chosen = chosen->get_subcommands().front();
  if (chosen->get_subcommands(nullptr).empty()) return 0;
  // Only a group of commands was named.
  std::fputs(app.help().c_str(), stderr);
  return kMisused;
}

}  // namespace katydid::cli
