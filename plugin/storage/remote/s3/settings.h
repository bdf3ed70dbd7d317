// Where a bucket is, and how to ask it, from the environment and the user's AWS profile.
#pragma once

#include <cstdint>
#include <string>

namespace torchcairn::s3 {

struct Settings {
  std::string bucket;
  std::string endpoint;  // Empty for Amazon's own.
  std::string region;    // Empty if nothing names one.
  std::string certificates;
  int64_t attempts;
  bool puts_bucket_in_host;
  bool sends_checksums;
  bool uses_fips;
  bool uses_dual_stack;

  // Throws InvalidArgumentError.
  static Settings of_environment(std::string bucket);
};

struct Address {
  bool has_tls;
  std::string host;
  uint32_t port;
  std::string host_header;
  std::string path;  // Of the bucket, without a last '/'.

  // Throws InvalidArgumentError for an endpoint that is no URL.
  static Address of(const Settings& settings);
};

// For signing too, where no region is named.
constexpr std::string_view kDefaultRegion = "us-east-1";

}  // namespace torchcairn::s3
