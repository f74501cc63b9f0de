#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace test {

/// A value in a file of other projects' outputs. It keeps the JSON library out of the tests' build.
class Reference {
 public:
  /// Reads from $KEEL_REFERENCE_DIR if that is set, else from tests/data. A missing file throws.
  static Reference load(std::string const& file);

  [[nodiscard]] Reference operator[](std::string const& key) const;
  [[nodiscard]] Reference at(std::size_t index) const;
  [[nodiscard]] std::vector<Reference> items() const;

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] double number() const;  ///< Also takes "inf", "-inf" and "nan".
  [[nodiscard]] long integer() const;
  [[nodiscard]] std::vector<double> numbers() const;

 private:
  struct Node;
  explicit Reference(Node const& node);

  std::shared_ptr<Node const> node_;
};

}  // namespace test
