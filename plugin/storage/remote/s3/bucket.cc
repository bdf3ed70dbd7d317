#include "storage/remote/s3/bucket.h"

#include <algorithm>

#include "base/text.h"
#include "storage/remote/s3/transfers.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

constexpr size_t kKeysInOneRequest = 1000;

struct Listing {
  std::string folder;  // Empty, or with its last '/'.
  std::string_view start{};
  bool goes_deep = false;
  size_t enough = SIZE_MAX;
};

class Bucket final : public FileSystem {
 public:
  explicit Bucket(std::shared_ptr<Client> client) : client_(std::move(client)) {}

  // A request's latency equals the transfer of a megabyte or two. The threads mostly wait, so their
  // number does not depend on the cores.
  FileSystemTraits traits() const override {
    return {.is_object_store = true,
            .read_size = 16 * kMiB,
            .read_gap = kMiB,
            .concurrency = 8,
            .write_buffer = kPartSize,
            .largest_file = kMostParts * kPartSize,
            .removal_batch = removes_batches_ ? kKeysInOneRequest : 1};
  }

  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    return start_download(client_, object_key(path));
  }

  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override {
    if (mode == WriteMode::kExisting && !stat(path))
      throw NotFoundError(formatted("cannot write {}: it is gone", quote(path)));
    return start_upload(client_, object_key(path));
  }

  // The listing also tells a missing bucket, which must not pass for an empty one.
  std::optional<FileInfo> stat(const std::string& path) override {
    const std::string key = key_of(path);
    FileInfo info{path.substr(path.rfind('/') + 1)};
    const Response found = key.empty() ? Response{.status = 404} : client_->send({"HEAD", key});
    if (found.is_success() && !(found.header("etag") + found.header("last-modified")).empty()) {
      info.size = parse_int(found.header("content-length")).value_or(0);
      info.modified = time_of(found.header("last-modified"));
      return info;
    }
    if (found.status != 404) client_->fail(found, "look at", key);
    info.is_directory = !entries({.folder = folder_of(path), .enough = 1}).empty() || key.empty();
    return info.is_directory ? std::optional(info) : std::nullopt;
  }

  std::vector<FileInfo> list(const std::string& directory) override {
    return list_starting_with(directory, "");
  }

  std::vector<FileInfo> list_starting_with(const std::string& directory,
                                           std::string_view prefix) override {
    std::vector<FileInfo> found = entries({folder_of(directory), prefix});
    std::erase_if(found, [](const FileInfo& entry) { return entry.name.empty(); });
    return found;
  }

  std::optional<std::vector<std::string>> files_below(const std::string& directory) override {
    std::vector<std::string> paths;
    for (FileInfo& entry : entries({.folder = folder_of(directory), .goes_deep = true})) {
      if (!entry.is_directory) paths.push_back(std::move(entry.name));
    }
    return paths;
  }

  void make_directory(const std::string& /*path*/) override {}
  // The store answers only once a change is durable.
  void sync_directory(const std::string& /*path*/) override {}

  void rename(const std::string& from, const std::string& /*to*/) override {
    throw StorageError(formatted("cannot rename the object {}", quote(from)));
  }

  // A store refuses to copy more than 5 GiB, and some cannot copy at all.
  bool copy(const std::string& existing, const std::string& path) override {
    if (!existing.starts_with(client_->url_of("") + "/")) return false;
    const std::string source =
        url_path(formatted("/{}/{}", client_->settings().bucket, key_of(existing)));
    const Response response =
        client_->send({"PUT", object_key(path), "", {{std::string(kCopySourceHeader), source}}});
    if (response.status == 400 || response.status == 405 || response.status == 501) return false;
    if (!response.is_success()) client_->fail(response, "copy", key_of(existing));
    return Xml(response.body).name() == "CopyObjectResult";
  }

  void remove(const std::string& path) override { remove_key(object_key(path)); }

  void remove_all(std::span<const std::string> paths) override {
    if (paths.size() > 1 && removes_batches_ && remove_batch(paths)) return;
    for (const std::string& path : paths) remove(path);
  }

  // Other programs, and earlier releases, mark a directory with an empty object.
  void remove_directory(const std::string& path) override {
    const std::string folder = folder_of(path);
    if (folder.empty()) return;
    const std::vector<FileInfo> found = entries({.folder = folder, .enough = 2});
    if (found.size() == 1 && found[0].name.empty()) remove_key(folder);
  }

 private:
  std::string key_of(const std::string& path) const {
    return path.substr(std::min(client_->url_of("").size() + 1, path.size()));
  }
  std::string folder_of(const std::string& path) const {
    const std::string key = key_of(path);
    return key.empty() ? "" : key + "/";
  }
  // Without a key, a request would be about the bucket itself.
  std::string object_key(const std::string& path) const {
    std::string key = key_of(path);
    if (key.empty()) throw StorageError(quote(path) + " is a bucket, and no file");
    return key;
  }

  // The folder's own marker is among them, without a name.
  std::vector<FileInfo> entries(const Listing& listing) {
    const std::string query = formatted(
        "list-type=2&prefix={}&max-keys={}{}",
        url_parameter(formatted("{}{}", listing.folder, listing.start)),
        std::min(listing.enough, kKeysInOneRequest), listing.goes_deep ? "" : "&delimiter=%2F");
    std::vector<FileInfo> found;
    const auto add = [&](std::string key, uint64_t size, double time) {
      const bool is_directory = key.ends_with('/');
      key.erase(0, listing.folder.size());
      if (key.ends_with('/')) key.pop_back();
      found.push_back({std::move(key), is_directory, false, size, time});
    };
    for (std::string from; found.size() < listing.enough;) {
      const Response response = client_->send({"GET", "", query + from});
      const Xml page(response.body);
      const std::string token = page.text("NextContinuationToken");
      const bool has_more = page.text("IsTruncated") == "true";
      if (error_code_of(response) == "NoSuchKey") break;  // From a server with real directories.
      if (!response.is_success() || page.name() != "ListBucketResult" ||
          (has_more && token.empty()))
        client_->fail(response, "list", listing.folder.substr(0, listing.folder.size() - 1));
      for (const Xml& object : page.all("Contents")) {
        add(object.text("Key"), parse_int(object.text("Size")).value_or(0),
            time_of(object.text("LastModified")));
      }
      for (const Xml& folder : page.all("CommonPrefixes")) add(folder.text("Prefix"), 0, 0);
      if (!has_more) break;
      from = "&continuation-token=" + url_parameter(token);
    }
    return found;
  }

  void remove_key(const std::string& key) {
    const Response response = client_->send({"DELETE", key});
    if (!response.is_success() && error_code_of(response) != "NoSuchKey")
      client_->fail(response, "remove", key);
  }

  // Says whether all went. If not, a request for each finds out why.
  bool remove_batch(std::span<const std::string> paths) {
    std::string list = "<Delete><Quiet>true</Quiet>";
    for (const std::string& path : paths)
      list += formatted("<Object>{}</Object>", element("Key", object_key(path)));
    list += "</Delete>";
    const Response response = client_->send(
        {"POST", "", "delete=", {{"content-md5", md5_of(list)}}, std::as_bytes(std::span(list))});
    if (response.status == 405 || response.status == 501) removes_batches_ = false;
    if (response.error != 0) client_->fail(response, "remove", key_of(paths[0]));
    const Xml result(response.body);
    return response.is_success() && result.name() == "DeleteResult" && result.all("Error").empty();
  }

  std::shared_ptr<Client> client_;
  std::atomic<bool> removes_batches_ = true;
};

}  // namespace

std::shared_ptr<FileSystem> open_bucket(std::string name, Pause pause) {
  return std::make_shared<Bucket>(
      std::make_shared<Client>(Settings::of_environment(std::move(name)), pause));
}

}  // namespace torchcairn::s3
