#pragma once

#include <string>
#include <vector>

namespace torchcairn::s3 {

// An element of a reply.
class Xml {
 public:
  // The element has no name and no children if the text is not XML.
  explicit Xml(std::string_view document);

  const std::string& name() const { return name_; }
  // Of the first child with that name. Empty if there is none.
  std::string text(std::string_view child) const;
  std::vector<Xml> all(std::string_view child) const;

 private:
  struct Child {
    std::string name;
    std::string contents;
  };

  std::string name_;
  std::vector<Child> children_;
};

// "<name>text</name>", with the text escaped.
std::string element(std::string_view name, std::string_view text);

}  // namespace torchcairn::s3
