#include "support/reference.hpp"

#include <nlohmann/json.hpp>

#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace test {

struct Reference::Node {
  std::shared_ptr<nlohmann::json const> document;
  nlohmann::json const* value;
};

Reference::Reference(Node const& node) : node_(std::make_shared<Node const>(node)) {}

Reference Reference::load(std::string const& file) {
  char const* const folder = std::getenv("KEEL_REFERENCE_DIR");
  std::string const path = std::string(folder != nullptr ? folder : KEEL_TEST_DATA) + "/" + file;
  std::ifstream in(path);
  if (!in) throw std::runtime_error("cannot open " + path);
  auto const document = std::make_shared<nlohmann::json const>(nlohmann::json::parse(in));
  return Reference({document, document.get()});
}

Reference Reference::operator[](std::string const& key) const {
  return Reference({node_->document, &node_->value->at(key)});
}

Reference Reference::at(std::size_t index) const {
  return Reference({node_->document, &node_->value->at(index)});
}

std::vector<Reference> Reference::items() const {
  std::vector<Reference> list;
  list.reserve(node_->value->size());
  for (std::size_t i = 0; i < node_->value->size(); ++i) list.push_back(at(i));
  return list;
}

bool Reference::is_null() const { return node_->value->is_null(); }
bool Reference::flag() const { return node_->value->get<bool>(); }
std::string Reference::text() const { return node_->value->get<std::string>(); }
long Reference::integer() const { return node_->value->get<long>(); }

double Reference::number() const {
  return node_->value->is_string() ? std::stod(text()) : node_->value->get<double>();
}

std::vector<double> Reference::numbers() const {
  std::vector<double> list;
  list.reserve(node_->value->size());
  for (Reference const& item : items()) list.push_back(item.number());
  return list;
}

}  // namespace test
