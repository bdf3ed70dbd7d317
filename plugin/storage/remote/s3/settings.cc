#include "storage/remote/s3/settings.h"

#include <aws/common/string.h>
#include <aws/common/uri.h>
#include <aws/sdkutils/aws_profile.h>

#include <algorithm>

#include "base/text.h"
#include "storage/remote/environment.h"
#include "storage/remote/s3/crt.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

// The section of ~/.aws/config that AWS_PROFILE chooses.
class Profile {
 public:
  Profile() {
    const auto path = owned(aws_get_config_file_path(allocator(), nullptr), aws_string_destroy);
    const auto name = owned(aws_get_profile_name(allocator(), nullptr), aws_string_destroy);
    if (!path || !name) return;
    file_ = owned(aws_profile_collection_new_from_file(allocator(), path.get(), AWS_PST_CONFIG),
                  aws_profile_collection_release);
    if (file_) section_ = aws_profile_collection_get_profile(file_.get(), name.get());
  }

  // The variables come first.
  std::string value(std::initializer_list<const char*> variables, const char* key) const {
    if (std::string set = setting(variables); !set.empty() || section_ == nullptr) return set;
    const auto name = owned(aws_string_new_from_c_str(allocator(), key), aws_string_destroy);
    const aws_profile_property* found = aws_profile_get_property(section_, name.get());
    return found == nullptr ? "" : aws_string_c_str(aws_profile_property_get_value(found));
  }
  bool says(const char* word, const char* variable, const char* key) const {
    const std::string text = value({variable}, key);
    return aws_array_eq_c_str_ignore_case(text.data(), text.size(), word);
  }

 private:
  std::shared_ptr<aws_profile_collection> file_;
  const aws_profile* section_ = nullptr;
};

int64_t attempts_in(const std::string& text) {
  const int64_t attempts = text.empty() ? 11 : parse_int(text).value_or(0);
  if (attempts >= 1) return attempts;
  throw InvalidArgumentError(formatted("AWS_MAX_ATTEMPTS must be at least 1, not {}", quote(text)));
}

bool is_virtual_addressing(const std::string& style) {
  if (style.empty() || style == "auto" || style == "virtual") return style == "virtual";
  throw InvalidArgumentError(
      formatted("TORCHCAIRN_S3_ADDRESSING must be 'auto' or 'virtual', not {}", quote(style)));
}

// A name with a dot would not match Amazon's certificate.
bool fits_in_amazons_host(std::string_view bucket) {
  return bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == bucket.npos;
}

std::string amazons_endpoint(const Settings& settings) {
  const std::string_view region = settings.region.empty() ? kDefaultRegion : settings.region;
  const std::string_view domain = region.starts_with("cn-")     ? "amazonaws.com.cn"
                                  : region.starts_with("eusc-") ? "amazonaws.eu"
                                                                : "amazonaws.com";
  return formatted("https://s3{}{}.{}.{}", settings.uses_fips ? "-fips" : "",
                   settings.uses_dual_stack ? ".dualstack" : "", region, domain);
}

}  // namespace

Settings Settings::of_environment(std::string bucket) {
  const Profile profile;
  const std::string certificates = profile.value({"AWS_CA_BUNDLE"}, "ca_bundle");
  return {.bucket = std::move(bucket),
          .endpoint = profile.value({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "endpoint_url"),
          .region = profile.value({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"),
          .certificates = certificates.empty() ? setting({"SSL_CERT_FILE"}) : certificates,
          .attempts = attempts_in(setting({"AWS_MAX_ATTEMPTS"})),
          .puts_bucket_in_host = is_virtual_addressing(setting({"TORCHCAIRN_S3_ADDRESSING"})),
          .sends_checksums = !profile.says("when_required", "AWS_REQUEST_CHECKSUM_CALCULATION",
                                           "request_checksum_calculation"),
          .uses_fips = profile.says("true", "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint"),
          .uses_dual_stack =
              profile.says("true", "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint")};
}

Address Address::of(const Settings& settings) {
  std::string url = settings.endpoint.empty() ? amazons_endpoint(settings) : settings.endpoint;
  if (url.find("://") == std::string::npos) url.insert(0, "https://");
  const aws_byte_cursor cursor = cursor_of(url);
  aws_uri uri{};
  const bool is_parsed = aws_uri_init_parse(&uri, allocator(), &cursor) == AWS_OP_SUCCESS;
  const auto cleaning = owned(&uri, aws_uri_clean_up);
  const bool has_tls = aws_byte_cursor_eq_c_str_ignore_case(&uri.scheme, "https");
  // The address may hold a password, so the message does not repeat it.
  if (!is_parsed || uri.host_name.len == 0 || uri.userinfo.len > 0 ||
      !(has_tls || aws_byte_cursor_eq_c_str_ignore_case(&uri.scheme, "http")))
    throw InvalidArgumentError("write AWS_ENDPOINT_URL as https://host or http://host:port");

  const bool is_in_host = settings.puts_bucket_in_host ||
                          (settings.endpoint.empty() && fits_in_amazons_host(settings.bucket));
  const std::string label = is_in_host ? settings.bucket + "." : "";
  const std::string_view path = text_of(uri.path);
  const uint32_t usual_port = has_tls ? 443 : 80;
  const std::string_view host = text_of(uri.host_name);
  // Not every resolver knows that all names below localhost are this machine's.
  return {.has_tls = has_tls,
          .host = formatted("{}{}", host == "localhost" && !has_tls ? "" : label, host),
          .port = uri.port == 0 ? usual_port : uri.port,
          .host_header = formatted("{}{}", label, text_of(uri.authority)),
          .path = formatted("{}{}", path.substr(0, path.find_last_not_of('/') + 1),
                            is_in_host ? "" : "/" + settings.bucket)};
}

}  // namespace torchcairn::s3
