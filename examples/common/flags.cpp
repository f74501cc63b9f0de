#include "flags.hpp"

#include <CLI/CLI.hpp>

#include <charconv>
#include <stdexcept>
#include <vector>

#include "input.hpp"

namespace examples {

Flags::Flags(int argc, char** argv, char const* summary,
             std::initializer_list<std::span<Flag const>> tables) {
  CLI::App app(summary, argv[0]);
  app.allow_extras()->set_help_flag("--help", "print this");
  for (auto const table : tables) {
    for (Flag const& flag : table) {
      choices_[flag.name] = flag.value;
      if (*flag.value == '\0') {
        app.add_flag(flag.name)->description(flag.help)->disable_flag_override();
      } else {
        app.add_option(flag.name)->description(flag.help)->type_name(flag.value)->take_last();
      }
    }
  }

  // CLI11 wants the words backwards, and takes whatever follows a flag as its value. A flag at the
  // end gets this "--", and so the same message as one before another flag.
  std::vector<std::string> words{"--"};
  for (int i = argc - 1; i > 0; --i) {
    std::string const word = argv[i];
    if (word == "--help" || word.starts_with("--help=")) help = app.help();
    // Without this, `--name=` would take the next word too.
    if (word.starts_with("--") && word.find('=') == word.size() - 1) words.emplace_back();
    words.push_back(word);
  }
  if (help) return;
  app.parse(words);

  for (CLI::Option const* option : app.get_options()) {
    auto& last = values_[option->get_name()];
    for (std::string const& value : option->results()) {
      if (value.starts_with("--")) throw std::runtime_error(option->get_name() + " needs a value");
      last = value;
    }
  }
  if (app.remaining_size() > 0)
    throw std::runtime_error("unknown argument '" + app.remaining().front() + "'; see --help");
}

std::optional<std::string> Flags::text(std::string const& name) const { return values_.at(name); }

// Numbers go through from_chars, because CLI11 reads 010 as 8 and an empty value as 0.
int Flags::integer(std::string const& name, int usual, int lowest, int highest) const {
  auto const value = text(name);
  return value ? parse_int(name, *value, lowest, highest) : usual;
}

double Flags::real(std::string const& name, double usual) const {
  auto const value = text(name);
  if (!value) return usual;
  char const* const last = value->data() + value->size();
  auto const [end, error] = std::from_chars(value->data(), last, usual);
  if (error != std::errc{} || end != last)
    throw std::runtime_error(name + " must be a number, but is '" + *value + "'");
  return usual;
}

std::string Flags::choice(std::string const& name) const {
  std::string const& list = choices_.at(name);
  std::string value = text(name).value_or(list.substr(0, list.find('|')));
  if (value.find('|') != std::string::npos ||
      ('|' + list + '|').find('|' + value + '|') == std::string::npos) {
    throw std::runtime_error(name + " must be " + list + ", but is '" + value + "'");
  }
  return value;
}

}  // namespace examples
