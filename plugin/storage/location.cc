#include "storage/location.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

#include "base/parallel.h"
#include "base/process_local.h"
#include "base/text.h"
#include "storage/remote/driver.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

struct RegistryLock : std::mutex {};

std::map<std::string, std::shared_ptr<FileSystem>>& registry() {
  static auto* file_systems = new std::map<std::string, std::shared_ptr<FileSystem>>();
  return *file_systems;
}

// The "s3" of "s3://bucket". Empty for a local path.
std::string scheme_of(const std::string& path) {
  const size_t end = path.find("://");
  return end == std::string::npos || path.find('/') < end ? "" : path.substr(0, end);
}

std::shared_ptr<FileSystem> registered_file_system(const std::string& scheme) {
  const std::scoped_lock lock(process_local<RegistryLock>());
  const auto found = registry().find(scheme);
  return found == registry().end() ? nullptr : found->second;
}

std::shared_ptr<FileSystem> file_system_for(const std::string& scheme, const std::string& url) {
  if (auto registered = registered_file_system(scheme)) return registered;
  if (is_remote_scheme(scheme)) return remote_file_system(scheme, url);
  throw InvalidArgumentError(
      formatted("no file system handles {}. Use a local path, s3://, gs:// or hdfs://, or add one "
                "with register_file_system()",
                quote(scheme + "://")));
}

// Such as "az:", or the "simplecache::s3:" of fsspec.
bool looks_like_scheme(std::string_view name) {
  const auto is_allowed = [](unsigned char it) {
    return std::isalnum(it) != 0 ||
           std::string_view("+-._:").find(static_cast<char>(it)) != std::string_view::npos;
  };
  return name.ends_with(':') && std::isalpha(static_cast<unsigned char>(name[0])) != 0 &&
         std::ranges::all_of(name, is_allowed);
}

// "az:/bucket" is a valid local path, so the checkpoint would silently land on the local disk. So
// is the "/home/me/az:/bucket" that Path.resolve() makes of it, which passes only if that folder
// exists. What follows the scheme may hold a password, so no message has it.
void refuse_collapsed_url(const std::string& path) {
  std::string so_far;
  std::string_view previous;
  for (const std::string_view name : split(path, '/')) {
    const bool is_first = so_far.empty();
    so_far += formatted("{}/", name);
    if (std::exchange(previous, name) == "." || !looks_like_scheme(name)) continue;
    if (std::error_code ignored; !is_first && std::filesystem::is_directory(so_far, ignored))
      continue;
    throw InvalidArgumentError(formatted(
        "the path has {} instead of {}. Pass a URL as a string: pathlib.Path drops the second "
        "slash. For a local folder of that name, write {} in a string",
        quote(formatted("{}/", name)), quote(formatted("{}//", name)),
        quote(formatted("./{}/", name))));
  }
}

// ".." stays, because it means something else after a symbolic link. So does the "." that says that
// a folder is no scheme.
std::string absolute_path(const std::string& path) {
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error).string();
  if (error) throw StorageError(formatted("cannot resolve {}: {}", quote(path), error.message()));
  std::string clean;
  std::string_view previous;
  for (const std::string_view name : split(absolute, '/')) {
    if (std::exchange(previous, name) == "." && looks_like_scheme(name)) clean += "/.";
    if (!name.empty() && name != ".") clean += formatted("/{}", name);
  }
  return clean.empty() ? "/" : clean;
}

}  // namespace

void register_file_system(const std::string& scheme, std::shared_ptr<FileSystem> file_system) {
  const std::scoped_lock lock(process_local<RegistryLock>());
  if (file_system) {
    registry()[scheme] = std::move(file_system);
  } else {
    registry().erase(scheme);
  }
}

Location Location::resolve(const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    throw InvalidArgumentError(quote(path) + " is not a path");
  }
  const std::string scheme = scheme_of(path);
  if (scheme.empty()) {
    refuse_collapsed_url(path);
    if (path == "~" || path.starts_with("~/")) {
      throw InvalidArgumentError(
          formatted("{} starts with a '~', which only a shell expands. Expand it, or write './~' "
                    "for a directory of that name",
                    quote(path)));
    }
    return {local_file_system(), absolute_path(path)};
  }
  if (scheme == "file") return resolve(path.substr(7));
  return {file_system_for(scheme, path),
          path.substr(0, std::max(path.find_last_not_of('/') + 1, scheme.size() + 3))};
}

std::string Location::quoted() const { return quote(path_); }

Location Location::operator/(std::string_view name) const {
  return {file_system_, formatted("{}{}{}", path_, path_.ends_with('/') ? "" : "/", name)};
}

std::optional<Location> Location::parent() const {
  const size_t slash = path_.rfind('/');
  if (path_ == "/" || slash == std::string::npos) return std::nullopt;
  if (slash == 0) return Location(file_system_, "/");
  if (path_[slash - 1] == '/') return std::nullopt;  // "s3://bucket"
  return Location(file_system_, path_.substr(0, slash));
}

std::string read_range(const ReadableFile& file, uint64_t offset, uint64_t size) {
  std::string data(std::min(size, file.size() - std::min(offset, file.size())), '\0');
  const MutableBytes all = std::as_writable_bytes(std::span(data));
  data.resize(file.read(offset, {&all, 1}));
  return data;
}

void write_file(const Location& file, std::string_view contents, WriteMode mode) {
  const std::unique_ptr<WritableFile> out = file.fs().write(file.path(), mode);
  const Bytes all = bytes_of(contents);
  out->append({&all, 1});
  out->finish();
}

void stream_file(const ReadableFile& file, const std::function<void(std::string_view)>& take) {
  constexpr uint64_t kPartSize = uint64_t{4} << 20U;
  for (uint64_t offset = 0; offset < file.size(); offset += kPartSize) {
    throw_if_cancelled();
    take(read_range(file, offset, kPartSize));
    note_progress();
  }
}

void copy_file(const Location& from, const Location& to) {
  const std::unique_ptr<ReadableFile> in = from.open();
  const std::unique_ptr<WritableFile> out = to.fs().write(to.path(), WriteMode::kCreate);
  uint64_t copied = 0;
  stream_file(*in, [&](std::string_view part) {
    const Bytes bytes = bytes_of(part);
    out->append({&bytes, 1});
    copied += part.size();
  });
  if (copied < in->size()) throw ReplacedError(from.quoted() + " changed while it was being read");
  out->finish();
}

void set_modified(const Location& place, double seconds_since_1970) {
  const std::chrono::sys_time<std::chrono::nanoseconds> time(
      std::chrono::duration_cast<std::chrono::nanoseconds>(
          std::chrono::duration<double>(seconds_since_1970)));
  std::error_code ignored;
  if (place.path().starts_with('/'))
    std::filesystem::last_write_time(place.path(), std::chrono::file_clock::from_sys(time),
                                     ignored);
}

void check_file_size(const Location& file, uint64_t size, std::string_view advice) {
  const uint64_t limit = file.fs().traits().largest_file;
  if (limit == 0 || size <= limit) return;
  throw UnsupportedError(formatted("{} would have {}, and a file there can have at most {}. {}",
                                   file.quoted(), size_text(size), size_text(limit), advice));
}

void create_by_renaming(const Location& draft, const Location& name) {
  FileSystem& fs = draft.fs();
  fs.write(draft.path(), WriteMode::kCreate);
  try {
    fs.write(draft.path(), WriteMode::kExisting);
    fs.rename(draft.path(), name.path());
  } catch (const StorageError& error) {
    std::string left;
    try {
      fs.remove(draft.path());
    } catch (const StorageError&) {
      left = formatted(". The empty file {} remains", draft.quoted());
    }
    throw StorageError(formatted(
        "{}. Nothing was written: an atomic save has to reopen and rename a file. If this is a "
        "mounted bucket, pass its s3:// or gs:// URL instead{}",
        error.message(), left));
  }
}

bool make_directories(const Location& directory) {
  if (directory.is_on_object_store()) return false;
  if (const std::optional<FileInfo> info = directory.stat()) {
    if (info->is_directory) return false;
    throw AlreadyExistsError(
        formatted("{} is a file, where a directory is needed. Move it away or choose another path",
                  directory.quoted()));
  }
  const std::optional<Location> parent = directory.parent();
  if (parent) make_directories(*parent);
  directory.fs().make_directory(directory.path());
  if (parent) directory.fs().sync_directory(parent->path());
  return true;
}

void remove_tree(const Location& directory) {
  remove_entries(directory, directory.list());
  directory.fs().remove_directory(directory.path());
}

void remove_entries(const Location& directory, std::span<const FileInfo> entries, size_t threads) {
  const size_t batch_size = std::max<size_t>(directory.fs().traits().removal_batch, 1);
  std::vector<std::vector<std::string>> batches;
  for (const FileInfo& entry : entries) {
    if (entry.is_directory && !entry.is_link) {
      remove_tree(directory / entry.name);
      continue;
    }
    if (batches.empty() || batches.back().size() == batch_size) batches.emplace_back();
    batches.back().push_back((directory / entry.name).path());
  }
  const auto remove = [&](size_t i, size_t) {
    directory.fs().remove_all(batches[i]);
    note_progress();
  };
  // A cancelled save still clears up after itself, which parallel_for() would refuse.
  for (size_t i = 0; threads == 1 && i < batches.size(); ++i) remove(i, 0);
  if (threads > 1) parallel_for(batches.size(), threads, remove);
}

}  // namespace torchcairn
