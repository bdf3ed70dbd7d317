#include <atomic>
#include <random>

#include "base/text.h"
#include "interop/convert/convert.h"
#include "interop/convert/staging.h"
#include "interop/table_around.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/crc32c.h"
#include "interop/tensorflow/table.h"
#include "support.h"
#include "torchcairn/errors.h"
#include "torchcairn/logging.h"

namespace torchcairn {
namespace {

using test::contents_of;
using test::set_contents;
using test::table_around;
using test::TempDirectory;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (const std::string_view pair : split(digits, ' '))
    bytes += static_cast<char>(std::stoi(std::string(pair), nullptr, 16));
  return bytes;
}

std::mt19937 seeded() { return std::mt19937(7); }  // NOLINT(bugprone-random-generator-seed)

TEST(Crc, MatchesTheCheckValues) {
  const Bytes digits = bytes_of("123456789");
  EXPECT_EQ(extend_crc32c(0, digits), 0xE3069283);
  EXPECT_EQ(masked(extend_crc32c(0, digits)), 0xC78AB0E5);
}

TEST(Crc, IsTheSameWhereverBytesAreSplit) {
  std::mt19937 random = seeded();
  std::string text(300, '\0');
  for (char& byte : text) byte = static_cast<char>(random());
  const Bytes bytes = bytes_of(text);
  for (size_t at = 0; at <= bytes.size(); ++at) {
    EXPECT_EQ(extend_crc32c(extend_crc32c(0, bytes.first(at)), bytes.subspan(at)),
              extend_crc32c(0, bytes));
  }
}

TEST(TensorFlowBytes, SliceKeys) {
  EXPECT_EQ(tf::slice_key("w", {{2, 0}, {2, tf::kWholeAxis}}),
            from_hex("00 77 00 01 01 02 82 82 80 7f"));
  EXPECT_EQ(tf::slice_key("\xFF", {{63, 8192}, {64, INT64_MAX}}),
            from_hex("00 ff 00 00 01 01 02 bf c0 40 e0 20 00 ff c0 7f ff ff ff ff ff ff ff"));
}

TEST(TensorFlowBytes, Strings) {
  const std::string stored = from_hex("02 00 01 65 14 8e 11 61 62 63");
  EXPECT_THAT(tf::decode_strings(stored, {.shape = {3}, .masked_crc = 0xED36D31C}),
              ElementsAre("ab", "", "c"));
  EXPECT_FAILS(tf::decode_strings(stored, {.shape = {int64_t{1} << 50}}), CorruptionError,
               "past the end");
}

TEST(Table, SpansBlocks) {
  Table table = {{"", "header"}};
  for (int i = 0; i < 3000; ++i) table[formatted("layer/{}", i)] = std::string(i % 400, 'x');
  EXPECT_TRUE(decode_table(encode_table(table)) == table);
}

TEST(Table, ReadsSnappyAndRefusesMalformedBlocks) {
  const std::string plain = "00 01 01 6b 76 00 00 00 00 01 00 00 00";
  const auto decode = [](const std::string& digits, char type) {
    return decode_table(table_around(from_hex(digits), type));
  };
  EXPECT_EQ(decode("0d 30 " + plain, 1), (Table{{"k", "v"}}));
  EXPECT_FAILS(decode("0e 30 " + plain, 1), CorruptionError, "cannot be decompressed");
  EXPECT_FAILS(decode("ff ff ff ff 0f 00", 1), CorruptionError, "absurd size");
  EXPECT_FAILS(decode(plain, 2), CorruptionError, "cannot be decompressed");
  EXPECT_FAILS(decode("ff ff ff ff", 0), CorruptionError, "block is malformed");
  EXPECT_FAILS(decode("05 00 00 00 00 00 00", 0), CorruptionError, "key is malformed");
  EXPECT_FAILS(decode("00 7f 00 00 00 00 00", 0), CorruptionError, "past the end");
  EXPECT_FAILS(decode("00 01 00 6b " + plain, 0), CorruptionError, "out of order");
}

// Checksums stop chance damage early, so these changes come with right ones.
TEST(TensorFlowSource, AnyEntriesGiveAResultOrATypedError) {
  set_log_callback([](auto, auto&) {});
  for (const std::string prefix : {"tf_slices/model", "tf_objects/ckpt-1"}) {
    const TempDirectory directory;
    std::filesystem::copy(SAMPLES "/" + prefix.substr(0, prefix.find('/')), directory.path());
    const std::string index = directory / (prefix.substr(prefix.find('/') + 1) + ".index");
    const Table sound = decode_table(contents_of(index));
    std::mt19937 random = seeded();
    int refused = 0;
    for (int round = 0; round < 300; ++round) {
      Table table = sound;
      std::string& value = std::next(table.begin(), random() % table.size())->second;
      value[random() % value.size()] = static_cast<char>(random());
      set_contents(index, encode_table(table));
      try {
        open_source(index)->verify({});
      } catch (const CheckpointError&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 150);
  }
  set_log_callback(nullptr);
}

class HandMade : public ::testing::Test {
 protected:
  std::shared_ptr<Source> open(const tf::Index& index, const std::string& data) {
    set_contents(directory_ / "c.index", tf::encode_index(index));
    set_contents(directory_ / "c.data-00000-of-00001", data);
    return open_source(directory_ / "c");
  }

  std::shared_ptr<Source> open_objects(const std::vector<tf::Object>& objects) {
    tf::Index index;
    std::string data = tf::encode_string("text", index.entries["v"]);
    tf::Entry& graph = index.entries[std::string(tf::kGraphKey)];
    graph.offset = data.size();
    data += tf::encode_string(tf::encode_objects(objects), graph);
    return open(index, data);
  }

  TempDirectory directory_;
};

TEST_F(HandMade, SizesMustFitTheFile) {
  const auto with = [&](const tf::Entry& entry) { open({1, {{"w", entry}}}, "12345678"); };
  EXPECT_FAILS(with({.type = 1, .shape = {3}, .size = 8}), CorruptionError, "do not fit");
  EXPECT_FAILS(with({.type = 1, .shape = {-2}, .size = 8}), CorruptionError, "malformed");
  EXPECT_FAILS(with({.type = 1, .shape = {INT64_MAX, 2}}), CorruptionError, "malformed");
  EXPECT_FAILS(with({.type = 1, .shape = {2}, .shard = 1, .size = 8}), CorruptionError,
               "malformed");
  EXPECT_FAILS(with({.type = 1, .shape = {2}, .offset = INT64_MAX, .size = 8}), CorruptionError,
               "cut short in 'w'");
}

TEST_F(HandMade, GraphsMayHaveCyclesButNoLooseEndsOrEndlessDepth) {
  const tf::Object variable{.attributes = {{std::string(tf::kVariableAttribute), "v"}}};
  const auto cyclic =
      open_objects({{.children = {{"a", 1}}}, {.children = {{"up", 0}, {"v", 2}}}, variable});
  EXPECT_EQ(cyclic->graph().vertices.back().value, Value::bytes("text"));

  EXPECT_FAILS(open_objects({}), CorruptionError, "object that it lacks");
  EXPECT_FAILS(open_objects({{.children = {{"a", 9}}}}), CorruptionError, "object that it lacks");
  EXPECT_FAILS(open_objects({{.attributes = {{"x", "gone"}}}}), CorruptionError, "entry 'gone'");
  std::vector<tf::Object> chain;
  for (VertexId id = 1; id < 50'000; ++id) chain.push_back({.children = {{"a", id}}});
  chain.push_back(variable);
  EXPECT_FAILS(open_objects(chain), UnsupportedError, "levels deep");
}

TEST(Formats, AreToldApart) {
  EXPECT_EQ(format_of(SAMPLES "/gpt2"), Format::kSafetensors);
  EXPECT_EQ(format_of(SAMPLES "/tf_saved_model"), Format::kTensorFlow);
  EXPECT_EQ(format_of(SAMPLES "/dcp"), Format::kDistributed);
  EXPECT_EQ(open_source(SAMPLES "/dcp")->summary().tensor_count, 4);
  for (const char* name : {"protocol_2.pt", "protocol_5.pt", "before_zip.pt"})
    EXPECT_EQ(format_of(SAMPLES "/pickled/" + std::string(name)), Format::kTorch);
  EXPECT_EQ(format_of(SAMPLES "/pickled/arrays.npz"), Format::kNumpy);
  EXPECT_FAILS(format_of(SAMPLES "/tf_slices/model.data-00000-of-00002"), FormatError, "prefix");
}

TEST(Convert, ReportsProgressAndNeedsAFactoryOnlyForCasts) {
  const TempDirectory directory;
  const std::shared_ptr<Source> source = open_source(SAMPLES "/gpt2");
  for (const Format to : {Format::kTorchcairn, Format::kSafetensors, Format::kTensorFlow}) {
    const std::string destination = directory / std::string(format_name(to));
    EXPECT_FAILS(convert(*source, destination, {.to = to, .dtype = DType::kFloat16}),
                 UnsupportedError, "has to be cast");
    uint64_t total = 0;
    std::atomic<uint64_t> done = 0;
    convert(*source, destination,
            {.to = to,
             .io = {.progress = [&](uint64_t bytes) { done += bytes; },
                    .expect = [&](uint64_t bytes) { total = bytes; }}});
    EXPECT_EQ(total, source->summary().tensor_bytes);
    EXPECT_EQ(done, total);
    EXPECT_EQ(format_of(destination), to);
  }
}

TEST(Staging, ShowsNothingEarlyAndYieldsToARival) {
  const TempDirectory directory;
  const Location location = Location::resolve(directory.path());
  {
    Staging staging(location, {"data", "index"});
    write_file(staging.file(0), "ours");
    write_file(staging.file(1), "ours");
    EXPECT_FALSE((location / "data").stat());
    set_contents(directory / "index", "theirs");
    EXPECT_FAILS(staging.publish(), AlreadyExistsError, "index' exists");
  }
  EXPECT_EQ(location.list().size(), 1);
  EXPECT_EQ(contents_of(directory / "index"), "theirs");
}

TEST(Staging, RemovesTheDirectoriesThatItMade) {
  const TempDirectory directory;
  const Location location = Location::resolve(directory.path());
  {
    Staging staging(location / "a/b", {"c/d"});
    write_file(staging.scratch_file(), "");
  }
  EXPECT_THAT(location.list(), IsEmpty());
}

}  // namespace
}  // namespace torchcairn
