// What file_system.h promises, checked on every driver. The remote ones run where a variable names
// a bucket or directory to work in: tests/python/support/object_store.py sets TORCHCAIRN_TEST_S3.
#ifdef TORCHCAIRN_HAS_ARROW
#include <arrow/filesystem/localfs.h>

#include "storage/remote/arrow_file_system.h"
#endif

#include <map>
#include <random>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "storage/location.h"
#include "support.h"

namespace torchcairn {
namespace {

using testing::IsEmpty;
using testing::UnorderedElementsAre;

std::string noise(size_t size) {
  std::string block(std::min<size_t>(size, 65537), '\0');
  std::mt19937 random(size);
  for (char& byte : block) byte = static_cast<char>(random());
  std::string text;
  while (text.size() < size) text += block;
  return text.substr(0, size);
}

std::string contents(const Location& file) { return read_range(*file.open(), 0, UINT64_MAX); }

std::vector<std::string> names_in(const Location& directory) {
  std::vector<std::string> names;
  for (const FileInfo& entry : directory.list()) {
    names.push_back(entry.name + (entry.is_directory ? "/" : ""));
  }
  return names;
}

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    root_ = make_root();
    if (!root_) GTEST_SKIP() << "no server or no driver";
    make_directories(*root_);
  }

  void TearDown() override {
    if (root_) remove_tree(*root_);
  }

  FileSystem& fs() const { return root_->fs(); }
  const Location& root() const { return *root_; }
  Location at(std::string_view name) const { return *root_ / name; }
  bool is_object_store() const { return fs().traits().is_object_store; }

 private:
  std::optional<Location> make_root() const {
    if (GetParam() == "posix") return Location::resolve(local_ / "root");
#ifdef TORCHCAIRN_HAS_ARROW
    // The driver as it is set up for HDFS, but over a disk.
    if (GetParam() == "arrow") {
      return Location(
          make_arrow_file_system({std::make_shared<arrow::fs::LocalFileSystem>(), "arrow://"}),
          "arrow://" + local_ / "root");
    }
    const std::map<std::string, const char*> variables = {{"mount", "TORCHCAIRN_TEST_MOUNT"},
                                                          {"s3", "TORCHCAIRN_TEST_S3"},
                                                          {"gs", "TORCHCAIRN_TEST_GS"},
                                                          {"hdfs", "TORCHCAIRN_TEST_HDFS"}};
    if (const char* url = std::getenv(variables.at(GetParam()))) {  // NOLINT(*-mt-unsafe)
      return Location::resolve(url) / random_hex(16);
    }
#endif
    return std::nullopt;
  }

  test::TempDirectory local_;
  std::optional<Location> root_;
};

TEST_P(Conformance, FilesOfAnySizeComeBack) {
  for (const size_t size : {size_t{0}, size_t{1}, 10 * kMiB - 1, 10 * kMiB, 20 * kMiB + 3}) {
    const std::string data = noise(size);
    write_file(at(std::to_string(size)), data);
    EXPECT_EQ(at(std::to_string(size)).open()->size(), size);
    EXPECT_TRUE(contents(at(std::to_string(size))) == data) << size;
  }
}

TEST_P(Conformance, AppendsJoinUpAndTheirMemoryMayBeReused) {
  const auto out = fs().write(at("file").path(), WriteMode::kCreate);
  std::string expected;
  for (const size_t size : {size_t{7}, size_t{0}, 6 * kMiB, kKiB}) {
    std::string data = noise(size);
    out->append(std::vector{bytes_of(data), Bytes(), bytes_of(data)});
    expected += data + data;
    data.assign(size, 'x');
  }
  out->finish();
  EXPECT_TRUE(contents(at("file")) == expected);
}

TEST_P(Conformance, AReadScattersAndIsShortOnlyAtTheEnd) {
  write_file(at("file"), "0123456789");
  const auto file = at("file").open();
  std::string target = "........";
  const MutableBytes all = std::as_writable_bytes(std::span(target));
  EXPECT_EQ(file->read(1, std::vector{all.subspan(5, 2), MutableBytes(), all.first(3)}), 5);
  EXPECT_EQ(target, "345..12.");
  EXPECT_EQ(file->read(7, std::vector{all.last(2), all.first(4)}), 3);
  EXPECT_EQ(target, "945..178");
  EXPECT_EQ(file->read(0, std::vector{all.first(2), all.subspan(2, 2)}), 4);
  EXPECT_EQ(target, "0123.178");
  EXPECT_EQ(file->read(10, std::vector{all}), 0);
  EXPECT_EQ(file->read(99, std::vector{all}), 0);
  EXPECT_EQ(file->read(0, {}), 0);
}

TEST_P(Conformance, AStretchMayBeReadOutOfOrderOrOnlyInPart) {
  const std::string data = noise(3 * kMiB);
  write_file(at("file"), data);
  const auto file = at("file").open();
  for (const std::vector<size_t>& starts :
       {std::vector<size_t>{1, 2, 3, 4, 5}, {1, 2}, {2, 1, 2, 4, 5, 6, 7}}) {
    const auto stretch = file->in_order(400'000, 2'000'000);
    for (const size_t start : starts) {
      EXPECT_TRUE(read_range(stretch ? *stretch : *file, start * 400'000, 400'000) ==
                  data.substr(start * 400'000, 400'000));
    }
  }
}

TEST_P(Conformance, ManyThreadsShareAFileSystemAndAFile) {
  const std::string data = noise(kMiB);
  write_file(at("shared"), data);
  const auto file = at("shared").open();
  parallel_for(16, 8, [&](size_t i, size_t) {
    write_file(at(std::to_string(i)), read_range(*file, i * 50'000, 70'000));
    EXPECT_TRUE(contents(at(std::to_string(i))) == data.substr(i * 50'000, 70'000));
  });
}

TEST_P(Conformance, WhatIsMissingIsNotFound) {
  EXPECT_FAILS(at("absent").open(), NotFoundError, at("absent").path());
  EXPECT_FAILS(fs().write(at("absent").path(), WriteMode::kExisting), NotFoundError, "absent");
  EXPECT_FALSE(at("absent").stat());
  EXPECT_THAT(at("absent").list(), IsEmpty());
  fs().remove(at("absent").path());
  fs().remove_directory(at("absent").path());
  EXPECT_THAT(names_in(root()), IsEmpty());
}

TEST_P(Conformance, AFileRemovedWhileOpenIsWholeOrNotFound) {
  write_file(at("file"), "contents");
  const auto file = at("file").open();
  fs().remove(at("file").path());
  EXPECT_FALSE(at("file").stat());
  try {
    EXPECT_EQ(read_range(*file, 0, 8), "contents");
  } catch (const NotFoundError& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr(at("file").path()));
  }
}

TEST_P(Conformance, ListingsHoldOneLevelOfOneDirectory) {
  make_directories(at("run/1"));
  make_directories(at("run2"));
  write_file(at("run/1/deep"), "");
  write_file(at("run/a b+c%20=é"), "12345");
  write_file(at("run2/other"), "");
  EXPECT_THAT(names_in(at("run")), UnorderedElementsAre("1/", "a b+c%20=é"));
  EXPECT_TRUE(at("run/1").stat().value().is_directory);
  EXPECT_FALSE(at("ru").stat());
  const FileInfo info = at("run/a b+c%20=é").stat().value();
  EXPECT_EQ(info.name, "a b+c%20=é");
  EXPECT_EQ(info.size, 5);
  EXPECT_NEAR(info.modified, seconds_since_1970(), 3600);
}

TEST_P(Conformance, OnlyAnEmptyDirectoryIsRemoved) {
  make_directories(at("step"));
  write_file(at("step/file"), "kept");
  fs().remove_directory(at("step").path());
  fs().remove_directory(at("step/file").path());
  EXPECT_EQ(contents(at("step/file")), "kept");
  fs().remove(at("step/file").path());
  fs().remove_directory(at("step").path());
  EXPECT_THAT(names_in(root()), IsEmpty());
}

TEST_P(Conformance, CreatingReplacesOnlyAnObject) {
  write_file(at("file"), "old");
  if (is_object_store()) {
    write_file(at("file"), "new");
  } else {
    EXPECT_FAILS(write_file(at("file"), "new"), StorageError, at("file").path());
  }
  EXPECT_EQ(contents(at("file")), is_object_store() ? "new" : "old");
}

TEST_P(Conformance, AnObjectShowsOnlyWhenItIsFinished) {
  if (!is_object_store()) GTEST_SKIP();
  write_file(at("file"), "old");
  for (const size_t size : {size_t{5}, 11 * kMiB}) {
    auto out = fs().write(at("file").path(), WriteMode::kCreate);
    out->append(std::vector{bytes_of(noise(size))});
    EXPECT_TRUE(contents(at("file")) == "old");
    out.reset();
    EXPECT_TRUE(contents(at("file")) == "old");
  }
}

TEST_P(Conformance, AMarkerIsFilledAndRenamed) {
  if (is_object_store()) GTEST_SKIP();
  fs().write(at("marker").path(), WriteMode::kCreate);
  write_file(at("marker"), "first", WriteMode::kExisting);
  fs().rename(at("marker").path(), at("manifest").path());
  fs().sync_directory(root().path());
  EXPECT_FAILS(fs().rename(at("marker").path(), at("manifest").path()), NotFoundError, "marker");
  EXPECT_THAT(names_in(root()), UnorderedElementsAre("manifest"));
  EXPECT_EQ(contents(at("manifest")), "first");
}

TEST_P(Conformance, ARenameReplacesAtomicallyOrChangesNothing) {
  write_file(at("from"), "new");
  write_file(at("to"), "old");
  if (is_object_store()) {
    EXPECT_FAILS(fs().rename(at("from").path(), at("to").path()), StorageError, "cannot");
    EXPECT_EQ(contents(at("from")), "new");
  } else {
    fs().rename(at("from").path(), at("to").path());
  }
  EXPECT_EQ(contents(at("to")), is_object_store() ? "old" : "new");
}

TEST_P(Conformance, FilesAreFoundByTheirStartAndRemovedTogether) {
  const std::vector<std::string> names = {"a<1>&", "a'2\"", "a 3", "b"};
  for (const std::string& name : names) write_file(at(name), "x");
  std::vector<FileInfo> found = fs().list_starting_with(root().path(), "a");
  EXPECT_EQ(found.size(), 3);
  found.push_back({"absent"});
  remove_entries(root(), found);
  EXPECT_THAT(names_in(root()), UnorderedElementsAre("b"));
}

INSTANTIATE_TEST_SUITE_P(Drivers, Conformance,
                         testing::Values("posix", "mount", "arrow", "s3", "gs", "hdfs"),
                         [](const auto& driver) { return driver.param; });

}  // namespace
}  // namespace torchcairn
