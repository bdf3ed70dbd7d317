#include "format/deltas.h"
#include "format/names.h"
#include "format/proto_conversion.h"
#include "torchcairn/exchange.pb.h"
#include "torchcairn/manifest.pb.h"

namespace torchcairn {
namespace {

void add_box(const Box& box, proto::Boxes& out) {
  out.add_numbers(std::ssize(box.shape));
  for (const int64_t start : box.origin) out.add_numbers(start);
  for (const int64_t size : box.shape) out.add_numbers(size);
}

class BoxReader {
 public:
  explicit BoxReader(const proto::Boxes& boxes)
      : numbers_(boxes.numbers().data(), static_cast<size_t>(boxes.numbers_size())) {}

  Box next() {
    expect_sound(!numbers_.empty(), "a box is missing");
    const auto rank = static_cast<size_t>(numbers_[0]);
    expect_sound(rank <= kMaxTensorRank && 2 * rank < numbers_.size(), "a box is cut short");
    const auto origin = numbers_.subspan(1, rank);
    const auto shape = numbers_.subspan(1 + rank, rank);
    numbers_ = numbers_.subspan(1 + 2 * rank);
    return {{origin.begin(), origin.end()}, {shape.begin(), shape.end()}};
  }

 private:
  std::span<const int64_t> numbers_;
};

void expect_columns(int rows, auto... others) {
  expect_sound(((others == rows) && ...), "a table's columns differ in length");
}

void add_pieces(const std::vector<Piece>& pieces, proto::Pieces& out) {
  for (const Piece& piece : pieces) {
    out.add_tensors(piece.tensor);
    add_box(piece.box, *out.mutable_boxes());
    out.add_files(piece.file);
    out.add_offsets(piece.offset);
    out.add_first_chunks(piece.first_chunk);
  }
}

std::vector<Piece> read_pieces(const proto::Pieces& in) {
  expect_columns(in.tensors_size(), in.files_size(), in.offsets_size(), in.first_chunks_size());
  std::vector<Piece> pieces;
  pieces.reserve(in.tensors_size());
  BoxReader boxes(in.boxes());
  for (int i = 0; i < in.tensors_size(); ++i) {
    pieces.push_back({in.tensors(i), boxes.next(), in.files(i), in.offsets(i), in.first_chunks(i)});
  }
  return pieces;
}

void write_data_file(const DataFile& file, proto::DataFile& out) {
  out.set_name(file.name);
  out.set_size(file.size);
  out.set_header_size(file.header_size);
  out.set_header_hash(file.header_hash);
  out.set_table_offset(file.table_offset);
  out.set_table_hash(file.table_hash);
  out.set_chunk_size(file.chunk_size);
  out.set_exposed_as(file.exposed_as);
  out.set_table(file.table);
  out.set_frame_hash(file.frame_hash);
  out.set_block_count(file.block_count);
}

DataFile read_data_file(const proto::DataFile& in) {
  expect_sound(is_bare_name(in.name()), "a data file's name is not a bare name");
  expect_sound(in.header_size() <= in.table_offset() && in.table_offset() <= in.size() &&
                   in.size() < uint64_t{1} << 62U && in.header_size() <= kMaxHeaderBytes &&
                   in.size() - in.table_offset() <= kMaxHeaderBytes,
               "a data file's parts do not fit in it");
  expect_sound(in.chunk_size() > 0 && in.chunk_size() % 16 == 0 && in.chunk_size() <= 16 * kMiB,
               "a data file's chunk size is not allowed");
  expect_sound(in.exposed_as().empty() ||
                   (is_exposable_name(in.exposed_as()) && in.table_offset() == in.size()),
               "an exposed file's name or end is not allowed");
  const uint64_t data_size = in.table_offset() - in.header_size();
  expect_sound(
      in.block_count() == 0 ||
          (in.block_count() <= std::min(data_size, kMaxHeaderBytes) / kIndexRowSize &&
           chunk_count(data_size, in.chunk_size()) * kHashSize == in.size() - in.table_offset()),
      "a delta file's index or table does not fit it");
  return {in.name(),         in.size(),       in.header_size(), in.header_hash(),
          in.table_offset(), in.table_hash(), in.chunk_size(),  in.exposed_as(),
          in.table(),        in.frame_hash(), in.block_count()};
}

void write_record(const StepRecord& record, proto::StepRecord& out) {
  out.set_step(record.step);
  out.set_sequence(record.sequence);
  if (record.resumed_from) out.set_resumed_from(*record.resumed_from);
  if (record.best_metric) out.set_best_metric(*record.best_metric);
  for (const auto& [name, value] : record.metrics) {
    proto::StepRecord::Metric& metric = *out.add_metrics();
    metric.set_name(name);
    metric.set_value(value);
  }
  if (record.recovery) {
    out.mutable_recovery()->set_epoch(record.recovery->epoch);
    out.mutable_recovery()->set_batch(record.recovery->batch);
  }
  for (const uint64_t sequence : record.superseded) out.add_superseded(sequence);
  for (const auto& [name, finished] : record.loops) {
    proto::StepRecord::Loop& loop = *out.add_loops();
    loop.set_name(name);
    loop.set_finished(finished);
  }
  out.set_active_loop(record.active_loop);
  out.set_name(record.name);
  out.set_is_file(record.is_file);
  out.set_metric(record.metric);
  out.set_maximize(record.maximize);
  out.set_directory_hash(record.directory_hash);
  out.set_diverged_before_first_step(record.diverged_before_first_step);
  out.mutable_rolled_back()->Add(record.rolled_back.begin(), record.rolled_back.end());
  out.mutable_reinstated()->Add(record.reinstated.begin(), record.reinstated.end());
}

StepRecord read_record(const proto::StepRecord& in) {
  StepRecord record{.step = in.step(),
                    .sequence = in.sequence(),
                    .metric = in.metric(),
                    .maximize = in.maximize(),
                    .active_loop = in.active_loop(),
                    .superseded = {in.superseded().begin(), in.superseded().end()}};
  expect_sound(in.name().empty() || is_relative_name(in.name()), "a step's name leaves its run");
  record.name = in.name();
  record.is_file = in.is_file();
  record.directory_hash = in.directory_hash();
  record.diverged_before_first_step = in.diverged_before_first_step();
  record.rolled_back.assign(in.rolled_back().begin(), in.rolled_back().end());
  record.reinstated.assign(in.reinstated().begin(), in.reinstated().end());
  if (in.has_resumed_from()) record.resumed_from = in.resumed_from();
  if (in.has_best_metric()) record.best_metric = in.best_metric();
  if (in.has_recovery()) record.recovery = {in.recovery().epoch(), in.recovery().batch()};
  for (const auto& metric : in.metrics()) record.metrics[metric.name()] = metric.value();
  for (const auto& loop : in.loops()) record.loops[loop.name()] = loop.finished();
  return record;
}

void write_delta(const DeltaSummary& delta, proto::Delta& out) {
  out.set_base_name(delta.base_name);
  out.set_base_id(delta.base_id);
  out.set_is_needed(delta.is_needed);
  out.set_elements(delta.elements);
  out.set_changed(delta.changed);
  out.set_whole_bytes(delta.whole_bytes);
  out.set_delta_bytes(delta.delta_bytes);
}

DeltaSummary read_delta(const proto::Delta& in) {
  expect_sound(is_bare_name(in.base_name()) || (in.base_name().empty() && !in.is_needed()),
               "its base's name is not a bare name");
  return {in.base_name(), in.base_id(),     in.is_needed(),  in.elements(),
          in.changed(),   in.whole_bytes(), in.delta_bytes()};
}

void write_non_finite(const std::optional<NonFinite>& found, auto& owner) {
  if (!found) return;
  proto::NonFinite& out = *owner.mutable_non_finite();
  out.set_count(found->count);
  out.set_key(found->key);
  out.set_has_nan(found->has_nan);
}

std::optional<NonFinite> read_non_finite(const auto& owner) {
  if (!owner.has_non_finite()) return std::nullopt;
  const proto::NonFinite& in = owner.non_finite();
  return NonFinite{in.count(), in.key(), in.has_nan()};
}

}  // namespace

std::string encode(const Summary& summary) {
  Owned<proto::Summary> out;
  out->set_save_id(summary.save_id);
  out->set_time(summary.time);
  out->set_tensor_count(summary.tensor_count);
  out->set_tensor_bytes(summary.tensor_bytes);
  out->set_world_size(summary.world_size);
  out->set_producer(summary.producer);
  out->set_exposes_files(summary.exposes_files);
  out->set_revision(summary.revision);
  out->set_first_id(summary.first_id);
  out->set_copied_from(summary.copied_from);
  for (const std::string& key : summary.trimmed) out->add_trimmed(key);
  to_proto(summary.metadata, *out->mutable_metadata());
  if (summary.inference) out->set_inference(*summary.inference);
  if (summary.record) write_record(*summary.record, *out->mutable_record());
  if (summary.delta) write_delta(*summary.delta, *out->mutable_delta());
  write_non_finite(summary.non_finite, *out);
  return out.bytes();
}

void decode(std::string_view bytes, Summary& summary) {
  Owned<proto::Summary> in(bytes);
  expect_sound(is_save_id(in->save_id()), "the save id is malformed");
  summary.save_id = in->save_id();
  summary.time = in->time();
  summary.tensor_count = in->tensor_count();
  summary.tensor_bytes = in->tensor_bytes();
  summary.world_size = static_cast<int>(in->world_size());
  summary.producer = in->producer();
  summary.exposes_files = in->exposes_files();
  summary.revision = in->revision();
  summary.first_id = in->first_id();
  summary.copied_from = in->copied_from();
  summary.trimmed.assign(in->trimmed().begin(), in->trimmed().end());
  summary.metadata = from_proto(in->metadata());
  if (in->has_inference()) summary.inference = in->inference();
  if (in->has_record()) summary.record = read_record(in->record());
  if (in->has_delta()) summary.delta = read_delta(in->delta());
  summary.non_finite = read_non_finite(*in);
}

std::string encode(const FileTable& table) {
  Owned<proto::FileTable> out;
  out->set_exposes_assets(table.exposes_assets);
  if (!table.carried.empty()) add_pieces(table.carried, *out->mutable_carried());
  for (const DataFile& file : table.files) write_data_file(file, *out->add_files());
  for (const AssetFile& asset : table.assets) {
    proto::Asset& entry = *out->add_assets();
    entry.set_name(asset.name);
    entry.set_size(asset.size);
    entry.set_hash(asset.hash);
    entry.set_is_json(asset.is_json);
  }
  return out.bytes();
}

void decode(std::string_view bytes, FileTable& table) {
  Owned<proto::FileTable> in(bytes);
  table.exposes_assets = in->exposes_assets();
  table.carried = read_pieces(in->carried());
  for (const proto::DataFile& file : in->files()) table.files.push_back(read_data_file(file));
  for (const proto::Asset& asset : in->assets()) {
    expect_sound(is_relative_name(asset.name()), "an asset's name leads out of its directory");
    expect_sound(!table.exposes_assets || is_exposable_name(asset.name()),
                 "an asset's name is one of the checkpoint's own");
    table.assets.push_back({asset.name(), asset.size(), asset.hash(), asset.is_json()});
  }
}

std::string encode(std::span<const std::vector<Piece>> pieces_by_tensor) {
  Owned<proto::Pieces> out;
  for (const std::vector<Piece>& pieces : pieces_by_tensor) add_pieces(pieces, *out);
  return out.bytes();
}

void decode(std::string_view bytes, std::vector<Piece>& pieces) {
  pieces = read_pieces(*Owned<proto::Pieces>(bytes));
}

std::string encode(const Offer& offer) {
  Owned<proto::Offer> out;
  to_proto(offer.graph, *out->mutable_graph());
  for (const Holding& holding : offer.holdings) {
    out->add_tensors(holding.tensor);
    add_box(holding.box, *out->mutable_boxes());
    out->add_deferred(holding.is_deferred);
    out->add_too_large(holding.is_too_large);
  }
  for (TensorId tensor = 0; tensor < offer.graph.tensors.size(); ++tensor) {
    if (offer.graph.tensors[tensor].traits.buffer) out->add_buffers(tensor);
  }
  for (VertexId vertex = 0; vertex < offer.graph.vertices.size(); ++vertex) {
    if (offer.graph.vertices[vertex].has_role(Role::kGenerator)) out->add_generators(vertex);
  }
  return out.bytes();
}

void decode(std::string_view bytes, Offer& offer) {
  Owned<proto::Offer> in(bytes);
  offer.graph = from_proto(in->graph());
  expect_columns(in->tensors_size(), in->deferred_size());
  expect_columns(in->tensors_size(), in->too_large_size());
  BoxReader boxes(in->boxes());
  for (int i = 0; i < in->tensors_size(); ++i)
    offer.holdings.push_back({in->tensors(i), boxes.next(), in->deferred(i), in->too_large(i)});
  for (const TensorId tensor : in->buffers()) offer.graph.tensors.at(tensor).traits.buffer = true;
  for (const VertexId vertex : in->generators())
    offer.graph.vertices.at(vertex).traits.role = Role::kGenerator;
}

std::string encode(const Orders& orders) {
  Owned<proto::Orders> out;
  out->set_save_id(orders.save_id);
  for (const Duty& duty : orders.duties) {
    out->add_holdings(duty.holding);
    out->add_tensors(duty.tensor);
    out->add_stored_dtypes(static_cast<uint32_t>(duty.stored_dtype));
    add_box(duty.box, *out->mutable_boxes());
  }
  for (uint32_t moment = 0; moment < kMoments; ++moment) {
    const auto& checks = orders.checks.at(moment);
    if (!checks) continue;
    proto::Orders::Checks& columns = *out->add_checks();
    columns.set_moment(moment);
    for (const Check& check : *checks) {
      columns.add_holdings(check.holding);
      columns.add_weights(check.weight);
    }
  }
  out->mutable_replaced()->Add(orders.replaced.begin(), orders.replaced.end());
  return out.bytes();
}

void decode(std::string_view bytes, Orders& orders) {
  Owned<proto::Orders> in(bytes);
  orders.save_id = in->save_id();
  expect_columns(in->holdings_size(), in->tensors_size(), in->stored_dtypes_size());
  BoxReader boxes(in->boxes());
  for (int i = 0; i < in->holdings_size(); ++i) {
    orders.duties.push_back({in->holdings(i), in->tensors(i),
                             stored_dtype_numbered(in->stored_dtypes(i)), boxes.next()});
  }
  for (const proto::Orders::Checks& columns : in->checks()) {
    expect_columns(columns.holdings_size(), columns.weights_size());
    std::vector<Check>& checks = orders.checks.at(columns.moment()).emplace();
    for (int i = 0; i < columns.holdings_size(); ++i)
      checks.push_back({columns.holdings(i), columns.weights(i)});
  }
  orders.replaced.assign(in->replaced().begin(), in->replaced().end());
}

std::string encode(const Report& report) {
  Owned<proto::Report> out;
  for (const DataFile& file : report.files) write_data_file(file, *out->add_files());
  add_pieces(report.pieces, *out->mutable_pieces());
  write_non_finite(report.non_finite, *out);
  out->set_shared_bytes(report.shared_bytes);
  return out.bytes();
}

void decode(std::string_view bytes, Report& report) {
  Owned<proto::Report> in(bytes);
  for (const proto::DataFile& file : in->files()) report.files.push_back(read_data_file(file));
  report.pieces = read_pieces(in->pieces());
  report.non_finite = read_non_finite(*in);
  report.shared_bytes = in->shared_bytes();
}

}  // namespace torchcairn
