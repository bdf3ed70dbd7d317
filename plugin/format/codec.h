// Structs to protobuf bytes and back. Only this folder sees generated code.
#pragma once

#include <span>
#include <string_view>

#include "format/records.h"

namespace torchcairn {

std::string encode(const Value& value);
std::string encode(const Graph& graph);
std::string encode(const Summary& summary);
std::string encode(const FileTable& table);
std::string encode(std::span<const std::vector<Piece>> pieces_by_tensor);
std::string encode(const Offer& offer);
std::string encode(const Orders& orders);
std::string encode(const Report& report);

// Each checks that the result is sound in itself, and throws CorruptionError otherwise.
void decode(std::string_view bytes, Value& value);
void decode(std::string_view bytes, Graph& graph);
void decode(std::string_view bytes, Summary& summary);
void decode(std::string_view bytes, FileTable& table);
void decode(std::string_view bytes, std::vector<Piece>& pieces);
void decode(std::string_view bytes, Offer& offer);
void decode(std::string_view bytes, Orders& orders);
void decode(std::string_view bytes, Report& report);

}  // namespace torchcairn
