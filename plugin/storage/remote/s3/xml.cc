#include "storage/remote/s3/xml.h"

#include <aws/common/xml_parser.h>

#include <algorithm>

#include "base/text.h"
#include "storage/remote/s3/crt.h"

namespace torchcairn::s3 {

Xml::Xml(std::string_view document) {
  static constexpr auto kAddChild = [](aws_xml_node* node, void* self) {
    aws_byte_cursor contents{};
    const std::string name(text_of(aws_xml_node_get_name(node)));
    const int error = aws_xml_node_as_body(node, &contents);
    static_cast<Xml*>(self)->children_.push_back({name, std::string(text_of(contents))});
    return error;
  };
  const auto read_root = [](aws_xml_node* root, void* self) {
    static_cast<Xml*>(self)->name_ = text_of(aws_xml_node_get_name(root));
    return aws_xml_node_traverse(root, kAddChild, self);
  };
  const aws_xml_parser_options options{
      .doc = cursor_of(document), .on_root_encountered = read_root, .user_data = this};
  if (!document.empty() && aws_xml_parse(allocator(), &options) == AWS_OP_SUCCESS) return;
  name_.clear();
  children_.clear();
}

std::string Xml::text(std::string_view child) const {
  const auto found = std::ranges::find(children_, child, &Child::name);
  return found == children_.end() ? "" : without_xml_escapes(found->contents);
}

std::vector<Xml> Xml::all(std::string_view child) const {
  std::vector<Xml> found;
  for (const auto& [name, contents] : children_) {
    if (name == child) found.emplace_back(formatted("<{0}>{1}</{0}>", name, contents));
  }
  return found;
}

std::string element(std::string_view name, std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_special = std::string_view("<>&\r\n\t").find(letter) != std::string_view::npos;
    escaped += is_special ? formatted("&#{};", int{letter}) : std::string(1, letter);
  }
  return formatted("<{0}>{1}</{0}>", name, escaped);
}

}  // namespace torchcairn::s3
