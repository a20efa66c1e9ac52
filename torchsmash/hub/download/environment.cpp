#include "torchsmash/hub/download/environment.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <system_error>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash::hub {
namespace fs = std::filesystem;
namespace {

/// Returns the value of the first of `names` that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return {};
}

/// Expands a leading `~`, which a Dockerfile or a quoted assignment leaves as it is.
fs::path path_variable(std::initializer_list<const char*> names) {
  std::string value = variable(names);
  const std::string home = variable({"HOME"});
  if (!home.empty() && (value == "~" || value.starts_with("~/"))) value.replace(0, 1, home);
  return value;
}

/// Returns the folder `name` in the user's cache folder, unless `own_variable` gives another. The
/// result is empty if no variable says where that is.
fs::path cache_home(const char* own_variable, const char* name) {
  if (fs::path own = path_variable({own_variable}); !own.empty()) return own;
  if (const fs::path xdg = path_variable({"XDG_CACHE_HOME"}); !xdg.empty()) return xdg / name;
  const fs::path home = variable({"HOME"});
  return home.empty() ? home : home / ".cache" / name;
}

fs::path cache_folder(const fs::path& home) {
  fs::path cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  if (!cache.empty()) return cache;
  if (home.empty()) fail("there is no folder to download into: set HF_HOME or HOME");
  return home / "hub";
}

std::string access_token(const fs::path& home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    fs::path file = path_variable({"HF_TOKEN_PATH"});
    if (file.empty() && !home.empty()) file = home / "token";
    std::error_code absent;
    if (fs::exists(file, absent)) token = read_file(file);
  }
  // The token goes into a header line, which a line break would end.
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

bool is_true(std::string value) {
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  constexpr uint64_t kDefault = 10;
  // Huge values stand for "never", but libcurl counts milliseconds in an int.
  constexpr uint64_t kLongest = 12 * 60 * 60;
  const std::string text = variable({name});
  if (text.find_first_not_of("0123456789") != std::string::npos) {
    fail("{} is {:?}, which is not a whole number of seconds", name, text);
  }
  uint64_t seconds = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (parsed.ec == std::errc::result_out_of_range) seconds = kLongest;
  return std::chrono::seconds(seconds == 0 ? kDefault : std::min(seconds, kLongest));
}

std::string address(const char* name, const char* otherwise) {
  std::string url = variable({name});
  if (url.empty()) return otherwise;
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    fail("{} is {:?}, which does not start with https:// or http://", name, url);
  }
  while (url.ends_with('/')) url.pop_back();
  return url;
}

/// A libcurl that ships with the program would look for certificates where it was built.
std::string ca_bundle() {
  std::string bundle = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
  for (const char* system :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/cert.pem", "/etc/ssl/ca-bundle.pem"}) {
    if (std::error_code absent; bundle.empty() && fs::exists(system, absent)) bundle = system;
  }
  return bundle;
}

}  // namespace

Environment read_environment() {
  const fs::path home = cache_home("HF_HOME", "huggingface");
  return {
      .endpoint = address("HF_ENDPOINT", "https://huggingface.co"),
      .token = access_token(home),
      .ca_bundle = ca_bundle(),
      .cache = cache_folder(home),
      .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
      .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
  };
}

DatasetEnvironment read_dataset_environment() {
  const fs::path cache = cache_home("TORCHSMASH_DATASETS", "torchsmash/datasets");
  if (cache.empty()) fail("there is no folder to download into: set TORCHSMASH_DATASETS or HOME");
  return {cache, address("TORCHSMASH_DATASET_MIRROR", "")};
}

}  // namespace torchsmash::hub
