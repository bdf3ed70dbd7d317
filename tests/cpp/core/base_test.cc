// Values, text, errors, threads, and the local file system.
#include <cmath>

#include "base/parallel.h"
#include "base/text.h"
#include "storage/location.h"
#include "support.h"
#include "torchcairn/value.h"

namespace torchcairn::test {
namespace {

TEST(Value, ComparesExactly) {
  EXPECT_EQ(Value(NAN), Value(NAN));
  EXPECT_NE(Value(0.0), Value(-0.0));
  EXPECT_NE(Value(1), Value(true));
  EXPECT_NE(Value::list({1}), Value::tuple({1}));
}

TEST(Value, PrintsAsPythonAndSaysWhatItIsNot) {
  const Value value =
      Value::dict({{"a", Value::tuple({1, 2.0})}, {"b", Value::bytes("\n")}, {"c", {}}});
  EXPECT_EQ(value.to_string(), R"({'a': (1, 2.0), 'b': b'\x0a', 'c': None})");
  EXPECT_FAILS(value["a"].as_int(), MismatchError, "expected an integer");
  EXPECT_FAILS(value["z"], NotFoundError, "'z'");
}

TEST(Text, KeepsOnlyHarmlessCharacters) {
  EXPECT_EQ(printable("é\x1b[2J\xff\xc2\x9b\xed\xa0\x80"), R"(é\x1b[2J\xff\xc2\x9b\xed\xa0\x80)");
  EXPECT_EQ(size_text(1'490'000'000), "1.49 GB");
  EXPECT_EQ(size_text(999'999), "1 MB");
}

TEST(Errors, KeepTheirKindThroughText) {
  const std::runtime_error wrapped(formatted("in the interpreter:\n{}", FormatError("bad").what()));
  EXPECT_FAILS(rethrow_typed(wrapped), CorruptionError, "torchcairn.FormatError: bad");
  EXPECT_NO_THROW(rethrow_typed(std::runtime_error("another's")));
}

TEST(Parallel, RunsEachJobOnceAndRethrows) {
  std::vector<int> runs(100);
  parallel_for(runs.size(), 4, [&](size_t job, size_t) { ++runs[job]; });
  EXPECT_EQ(std::ranges::count(runs, 1), 100);
  EXPECT_FAILS(parallel_for(9, 3, [](size_t, size_t) { throw StorageError("full"); }), StorageError,
               "full");
}

TEST(Parallel, ACancelledTaskStopsItsWorkers) {
  const auto task = Task::start([] { parallel_for(SIZE_MAX / 2, 2, [](size_t, size_t) {}); });
  task->cancel();
  EXPECT_THROW(task->get(), CancelledError);
}

TEST(LocalFiles, TakeMorePartsThanOneSystemCallDoes) {
  const TempDirectory directory;
  const Location file = Location::resolve(directory / "file");
  std::vector<Bytes> parts;
  for (int i = 0; i < 3000; ++i) parts.push_back(bytes_of(i % 3 == 0 ? "" : "abc"));
  const auto out = file.fs().write(file.path(), WriteMode::kCreate);
  out->append(parts);
  out->finish();

  std::string read(6004, '-');
  std::vector<MutableBytes> bytes;
  for (char& byte : read) bytes.push_back(std::as_writable_bytes(std::span(&byte, 1)));
  EXPECT_EQ(file.open()->read(1, bytes), 5999);
  EXPECT_TRUE(read.starts_with("bcabc") && read.ends_with("abc-----"));
  EXPECT_THROW(write_file(file, "again"), StorageError);
}

TEST(LocalFiles, RemovingATreeFollowsNoLink) {
  const TempDirectory directory;
  make_directories(Location::resolve(directory / "kept"));
  make_directories(Location::resolve(directory / "tree/inner"));
  set_contents(directory / "kept/file", "precious");
  std::filesystem::create_directory_symlink(directory / "kept", directory / "tree/inner/link");
  remove_tree(Location::resolve(directory / "tree"));
  EXPECT_FALSE(std::filesystem::exists(directory / "tree"));
  EXPECT_EQ(contents_of(directory / "kept/file"), "precious");
}

TEST(Location, IsAbsoluteAndTidy) {
  EXPECT_EQ(Location::resolve("file:///a//./b/../").path(), "/a/b/..");
  EXPECT_EQ(Location::resolve("x").path(), std::filesystem::current_path() / "x");
  EXPECT_THROW(Location::resolve(""), InvalidArgumentError);
}

}  // namespace
}  // namespace torchcairn::test
