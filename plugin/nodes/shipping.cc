#include "nodes/shipping.h"

#include <array>
#include <random>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

constexpr uint64_t kTransferSize = 2 * kMiB;
// With two, the network carries one file while a disk is busy with another.
constexpr int kLanes = 2;

// The kind and the group of a file's audience, which go ahead of its bytes.
using SentAudience = std::array<uint32_t, 2>;

// One thread's work: the files that a rank sends, or receives, in one lane. Both ends go through
// their files in the order of the batch, so no ranks wait for each other in a circle.
class Line {
 public:
  Line(std::shared_ptr<Transport> transport, Location directory, int tag, bool sends)
      : transport_(std::move(transport)),
        directory_(std::move(directory)),
        tag_(tag),
        sends_(sends) {}

  void add(Shipment shipment) { shipments_.push_back(std::move(shipment)); }

  // A failure does not end it, since other ranks are waiting. The first is thrown at the end.
  void run() {
    buffer_.resize(kTransferSize);
    for (const Shipment& shipment : shipments_) {
      peer_ = sends_ ? shipment.to : shipment.from;
      if (lost_.contains(peer_)) continue;
      const auto failure = Failure::of([&] { sends_ ? send(shipment) : receive(shipment); });
      if (!failure) continue;
      throw_if_cancelled();
      lost_.insert(peer_);
      failure_ = {ErrorKind::kGroup,
                  formatted("lost the connection to rank {}, whose node may have died: {}", peer(),
                            first_line(failure->message()))};
    }
    if (failure_) failure_->raise();
  }

  // For any thread.
  int peer() const { return peer_; }
  uint64_t parts_moved() const { return parts_moved_; }

 private:
  void on_disk(const std::function<void()>& work) {
    throw_if_cancelled();
    if (!failure_) failure_ = Failure::of(work);
  }

  void for_each_part(uint64_t size, const std::function<void(uint64_t, MutableBytes)>& move) {
    for (uint64_t offset = 0; offset < size; offset += kTransferSize) {
      move(offset, std::span(buffer_).first(std::min(kTransferSize, size - offset)));
      ++parts_moved_;
      note_progress();
    }
  }

  void send(const Shipment& shipment) {
    const Location path = directory_ / shipment.name;
    std::unique_ptr<ReadableFile> file;
    on_disk([&] { file = path.open(); });
    const Audience audience = audience_of(path);
    const SentAudience sent = {static_cast<uint32_t>(audience.kind), audience.group};
    transport_->send(std::as_bytes(std::span(sent)), shipment.to, tag_);
    for_each_part(shipment.size, [&](uint64_t offset, MutableBytes part) {
      on_disk([&] {
        if (file->read(offset, {&part, 1}) < part.size())
          throw StorageError(path.quoted() + " shrank while it was being sent");
      });
      transport_->send(part, shipment.to, tag_);
    });
  }

  void receive(const Shipment& shipment) {
    SentAudience sent{};
    transport_->receive(std::as_writable_bytes(std::span(sent)), shipment.from, tag_);
    const Location path =
        limited_to(directory_ / shipment.name, {static_cast<Audience::Kind>(sent[0]), sent[1]});
    const Location parent = path.directory();
    std::unique_ptr<WritableFile> file;
    on_disk([&] {
      make_directories(parent);
      path.fs().remove(path.path());
      file = path.fs().write(path.path(), WriteMode::kCreate);
    });
    for_each_part(shipment.size, [&](uint64_t, MutableBytes part) {
      transport_->receive(part, shipment.from, tag_);
      const Bytes bytes = part;
      on_disk([&] { file->append({&bytes, 1}); });
    });
    on_disk([&] {
      file->finish();
      path.fs().sync_directory(parent.path());
    });
  }

  std::shared_ptr<Transport> transport_;
  Location directory_;
  int tag_;
  bool sends_;
  Shipments shipments_;
  std::vector<std::byte> buffer_;
  std::optional<Failure> failure_;
  std::set<int> lost_;
  std::atomic<int> peer_ = 0;
  std::atomic<uint64_t> parts_moved_ = 0;
};

// A rank's orders are a list of [from, to, name, size, tag].
std::vector<Value::List> orders_by_rank(Shipments batch, int ranks) {
  // By distance, so that at each moment all ranks send, and each to another.
  std::ranges::stable_sort(batch, {},
                           [&](const Shipment& it) { return (it.to - it.from + ranks) % ranks; });
  // No other batch has these tags, be it one under way or one that was given up.
  const int first_tag = static_cast<int>(std::random_device()() >> 2U);
  std::map<std::pair<int, int>, int> counts;
  std::vector<Value::List> orders(ranks);
  for (const Shipment& it : batch) {
    const int tag = first_tag + (counts[{it.from, it.to}]++ % kLanes);
    for (const int rank : {it.from, it.to})
      orders.at(rank).push_back(Value::list({it.from, it.to, it.name, it.size, tag}));
  }
  return orders;
}

using Lines = std::map<std::pair<int, bool>, std::shared_ptr<Line>>;

Lines lines_for(const Value& orders, int rank, const std::shared_ptr<Transport>& transport,
                const Location& directory) {
  Lines lines;
  for (const Value& order : orders.as_list()) {
    const Value::List& parts = order.as_list();
    const auto number = [&](size_t i) { return static_cast<int>(parts.at(i).as_int()); };
    const bool sends = number(0) == rank;
    std::shared_ptr<Line>& line = lines[{number(4), sends}];
    if (!line) line = std::make_shared<Line>(transport, directory, number(4), sends);
    line->add(
        {number(0), number(1), parts[2].as_string(), static_cast<uint64_t>(parts[3].as_int())});
  }
  return lines;
}

// A transport cannot be interrupted, so each line has a thread that can be left behind.
void run_lines(const Lines& lines, PeerWatch watch) {
  std::vector<std::pair<std::shared_ptr<Task>, const Line*>> running;
  try {
    for (const auto& [key, line] : lines)
      running.emplace_back(Task::start([owned = line] { owned->run(); }), line.get());
    for (const auto& awaited : running) {
      while (!awaited.first->wait_for(0.05)) {
        std::vector<int> peers;
        uint64_t parts = 0;
        for (const auto& [task, line] : running) {
          if (!task->wait_for(0)) peers.push_back(line->peer());
          parts += line->parts_moved();
        }
        watch.check(peers, parts);
      }
    }
  } catch (...) {
    for (const auto& [task, line] : running) task->cancel();
    throw;
  }
  for (const auto& [task, line] : running) task->get();
}

}  // namespace

void ship_files(GroupOperation& operation, const std::shared_ptr<Transport>& transport,
                const Location& directory, const std::function<Shipments()>& next_batch) {
  Value own;
  const auto carry_out = [&] {
    if (!own.is_none())
      run_lines(lines_for(own, operation.rank(), transport, directory), operation.watch_peers());
    return Value();
  };
  std::vector<Value::List> orders;
  const auto plan = [&] {
    Shipments batch = next_batch();
    orders.clear();
    if (!batch.empty()) orders = orders_by_rank(std::move(batch), operation.size());
    return Value();
  };
  const auto orders_for = [&](int rank) {
    return orders.empty() ? Value() : Value::list(std::move(orders[rank]));
  };
  do {
    own = operation.exchange<Value, Value>(
        Round::kMore, {.offer = carry_out, .decide = plan, .reply_to = orders_for});
  } while (!own.is_none());
}

}  // namespace torchcairn
