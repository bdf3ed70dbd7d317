#include "format/safetensors_header.h"

#include "base/text.h"
#include "format/little_endian.h"
#include "layout/box.h"

namespace torchcairn {

std::string_view safetensors_dtype(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kBool:           return "BOOL";
    case DType::kUInt8:          return "U8";
    case DType::kInt8:           return "I8";
    case DType::kUInt16:         return "U16";
    case DType::kInt16:          return "I16";
    case DType::kUInt32:         return "U32";
    case DType::kInt32:          return "I32";
    case DType::kUInt64:         return "U64";
    case DType::kInt64:          return "I64";
    case DType::kFloat16:        return "F16";
    case DType::kBFloat16:       return "BF16";
    case DType::kFloat32:        return "F32";
    case DType::kFloat64:        return "F64";
    case DType::kComplex64:      return "C64";
    case DType::kFloat8E4M3FN:   return "F8_E4M3";
    case DType::kFloat8E4M3FNUZ: return "F8_E4M3FNUZ";
    case DType::kFloat8E5M2:     return "F8_E5M2";
    case DType::kFloat8E5M2FNUZ: return "F8_E5M2FNUZ";
    case DType::kFloat8E8M0FNU:  return "F8_E8M0";
    case DType::kFloat4E2M1FNx2: return "F4";
    default:                     return "";
      // clang-format on
  }
}

std::optional<Shape> safetensors_shape(DType dtype, Shape shape) {
  const bool is_packed = dtype == DType::kFloat4E2M1FNx2;
  if (safetensors_dtype(dtype).empty() || (is_packed && shape.empty())) return std::nullopt;
  if (is_packed) shape.back() *= 2;
  return shape;
}

SafetensorsHeader::SafetensorsHeader(std::string_view metadata)
    : json_(formatted(R"({{"__metadata__":{})", metadata)), names_{"__metadata__"} {}

uint64_t SafetensorsHeader::add(std::string_view name, DType dtype, const Shape& shape) {
  std::string unique = printable(name);
  while (!names_.insert(unique).second) unique += formatted("#{}", names_.size());
  json_ += ",\"";
  for (const char character : unique) {
    if (character == '"' || character == '\\') json_ += '\\';
    json_ += character;
  }
  const uint64_t offset = data_size_;
  const uint64_t size = volume(shape) * element_size(dtype);
  data_size_ += size;
  const std::optional<Shape> listed = safetensors_shape(dtype, shape);
  json_ += formatted(R"(":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                     listed ? safetensors_dtype(dtype) : "U8",
                     listed ? join(*listed, ",") : std::to_string(size), offset, data_size_);
  return offset;
}

std::string SafetensorsHeader::finish(size_t alignment) && {
  json_ += '}';
  json_.append((alignment - (sizeof(uint64_t) + json_.size()) % alignment) % alignment, ' ');
  std::string header;
  append_fixed<uint64_t>(header, json_.size());
  return header + json_;
}

}  // namespace torchcairn
