#include "interop/file_source.h"

#include "layout/box.h"

namespace torchcairn {

Source::Reading FileSource::prepare(std::span<const ReadRequest> requests,
                                    const IoOptions& options) {
  const auto reader = std::make_shared<PieceReader>(files_, options);
  for (const ReadRequest& request : requests)
    reader->add(request, graph_.tensors[request.tensor].stored_dtype, pieces_[request.tensor]);
  reader->check_files();
  return [reader] { reader->run(); };
}

TensorId FileSource::add_tensor(DType dtype, Shape shape, std::vector<Piece> pieces) {
  pieces_.push_back(std::move(pieces));
  return graph_.add_tensor({dtype, dtype, std::move(shape)});
}

std::string shard_suffix(size_t number, size_t count) {
  return formatted("-{:05}-of-{:05}", number, count);
}

bool is_storable(const Shape& shape, size_t element_size) {
  return is_valid_shape(shape) && volume(shape) <= INT64_MAX / static_cast<int64_t>(element_size);
}

}  // namespace torchcairn
