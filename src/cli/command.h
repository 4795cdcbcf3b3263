#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace katydid::cli {

struct Setting;

// A flag's value as it was typed. The readers throw an Error that names the flag.
struct Argument {
  std::string flag;  // all its spellings
  std::string text;

  // A count may end in k or m for thousands or millions, and in K or M for the powers of 1024.
  int64_t integer(int64_t least, int64_t most = INT32_MAX) const;
  double number() const;
  void require_one_of(const std::vector<std::string>& supported) const;
};

// A command or subcommand being declared. It keeps CLI11, which is slow to compile, out of the commands'
// files. `names` is a list such as "--model-path,--model"; a name without dashes is positional. A flag whose
// help is empty is left out of --help. Targets must outlive the parse.
class Command {
 public:
  using Reader = std::function<void(const Argument&)>;

  Command add_command(const std::string& name, const std::string& description);
  // The heading in --help of the flags added from now on.
  void begin_group(std::string heading) { group_ = std::move(heading); }

  // `read` is called once for each time that the flag is given.
  void add_value(const std::string& names, const std::string& placeholder, const std::string& help,
                 Reader read);
  // Takes every argument up to the next flag, and calls `read` for each.
  void add_values(const std::string& names, const std::string& placeholder, const std::string& help,
                  Reader read);
  void add_text(const std::string& names, const std::string& placeholder, const std::string& help,
                std::string& target);
  void add_count(const std::string& names, const std::string& help, std::optional<int32_t>& target,
                 int32_t least = 1);
  // Separated by commas.
  void add_counts(const std::string& names, const std::string& help, std::vector<int32_t>& target,
                  int32_t least);
  void add_switch(const std::string& names, const std::string& help, std::function<void()> set);
  void add_switch(const std::string& names, const std::string& help, bool& target, bool value = true);

  // Hidden flags that are taken with a notice that they have no effect. Each name is a flag of its own.
  void add_ignored_switches(const std::string& names);
  void add_ignored_values(const std::string& names);

  // Adds --config, a YAML file of values for the flags that the command line leaves out. Call it before
  // adding those, since flags are read in the order of their declaration.
  void add_config_flag();

  // What the command does once its flags are read. It fails by throwing.
  void set_action(std::function<void()> action);

  // For the action: the arguments that were given, but for the flags named, as another command would take
  // them.
  std::vector<std::string> arguments_without(const std::vector<std::string>& flags) const;

  // Declares the commands with `declare`, runs the one that the arguments name, and returns the exit status.
  static int run(std::vector<std::string> arguments, const std::function<void(Command)>& declare);

  // For flags that come from a program, and not from a command line. `declare` adds the flags and then gives
  // them their values with `set`; they are read once it returns.
  static void read(const std::function<void(Command)>& declare);
  // False if there is no such flag.
  bool set(const Setting& setting);

 private:
  explicit Command(CLI::App* app) : app_(app) {}

  CLI::App* app_;
  std::string group_ = "Options";
};

}  // namespace katydid::cli
