#include "torchsmash/hub/download/http.h"

#include <curl/curl.h>

#include <cctype>
#include <exception>
#include <utility>

#include "torchsmash/base/fail.h"

namespace torchsmash::hub {
namespace {

CURL* new_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = started == CURLE_OK ? curl_easy_init() : nullptr;
  if (handle == nullptr) fail_system("libcurl could not be started");
  return handle;
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

/// Returns `scheme://host:port`, or an empty string unless `url` is a valid HTTP or HTTPS URL.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return lower_case(text == nullptr ? "" : text);
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return {};
  const std::string port = part(CURLUPART_PORT);
  return fmt::format("{}://{}{}{}", scheme, part(CURLUPART_HOST), port.empty() ? "" : ":", port);
}

/// What libcurl's callbacks share during one request.
struct Exchange {
  CURL* handle = nullptr;
  const BodySink* sink = nullptr;
  HttpResponse response;
  std::exception_ptr thrown;

  /// An exception must not unwind through libcurl, so it waits until the request has ended.
  template <typename F>
  bool guard(const F& body) noexcept {
    try {
      if (!thrown) body();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) response = {};  // Drops a proxy's or an interim response.
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
    const size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    std::string value(line.substr(colon + 1));
    value.erase(0, value.find_first_not_of(" \t"));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    response.headers[lower_case(std::string(line.substr(0, colon)))] = std::move(value);
  }

  void take_body(std::string_view bytes) const {
    if (sink != nullptr && (bytes.empty() || response.status / 100 == 2)) (*sink)(response, bytes);
  }
};

/// Is libcurl's header or body callback, which passes the bytes to the member function `kTake`.
template <auto kTake>
size_t on_bytes(char* bytes, size_t /*one*/, size_t count, void* state) {
  auto& exchange = *static_cast<Exchange*>(state);
  return exchange.guard([&] { (exchange.*kTake)({bytes, count}); }) ? count : 0;
}

int on_tick(void* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  auto& exchange = *static_cast<Exchange*>(state);
  return exchange.guard([&] { exchange.take_body({}); }) ? 0 : 1;
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

bool HttpResponse::resumes_at(int64_t offset) const {
  return status == 206 && header("content-range").starts_with(fmt::format("bytes {}-", offset));
}

HttpClient::HttpClient(Environment environment)
    : environment_(std::move(environment)),
      handle_(new_handle(), curl_easy_cleanup),
      origin_(origin_of(environment_.endpoint)) {
  if (origin_.empty()) fail("HF_ENDPOINT is not a valid address");
}

HttpResponse HttpClient::get(const std::string& url, int64_t offset, const BodySink& sink) {
  std::string target = url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    HttpResponse response = send(target, offset, &sink);
    if (response.redirect.empty()) return response;
    target = response.redirect;
  }
  return {.failure = "too many redirects"};
}

HttpResponse HttpClient::send(const std::string& url, int64_t offset, const BodySink* sink) {
  const std::string origin = origin_of(url);
  if (origin.empty()) return {.failure = "a redirect leads to something other than HTTP or HTTPS"};

  CURL* handle = handle_.get();
  curl_easy_reset(handle);
  const auto set = [&](CURLoption option, auto value) {
    const CURLcode code = curl_easy_setopt(handle, option, value);
    if (code != CURLE_OK) fail_system("libcurl refuses a setting: {}", curl_easy_strerror(code));
  };

  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  add_header("Accept-Encoding: identity");  // Sizes and ranges must count the file's own bytes.
  if (offset > 0) add_header(fmt::format("Range: bytes={}-", offset));
  if (origin == origin_ && !environment_.token.empty()) {
    add_header("Authorization: Bearer " + environment_.token);
  }
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_USERAGENT, "torchsmash");
  set(CURLOPT_NOSIGNAL, 1L);
  if (!environment_.ca_bundle.empty()) set(CURLOPT_CAINFO, environment_.ca_bundle.c_str());

  if (sink == nullptr) {
    set(CURLOPT_NOBODY, 1L);
    set(CURLOPT_TIMEOUT, static_cast<long>(environment_.metadata_timeout.count()));
  } else {
    const auto patience = static_cast<long>(environment_.download_timeout.count());
    set(CURLOPT_CONNECTTIMEOUT, patience);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, patience);
  }

  Exchange exchange{.handle = handle, .sink = sink};
  char detail[CURL_ERROR_SIZE] = {};
  set(CURLOPT_ERRORBUFFER, detail);
  set(CURLOPT_HEADERFUNCTION, &on_bytes<&Exchange::take_header>);
  set(CURLOPT_HEADERDATA, &exchange);
  set(CURLOPT_WRITEFUNCTION, &on_bytes<&Exchange::take_body>);
  set(CURLOPT_WRITEDATA, &exchange);
  set(CURLOPT_XFERINFOFUNCTION, on_tick);
  set(CURLOPT_XFERINFODATA, &exchange);
  set(CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl_easy_perform(handle);
  const std::string reason = detail[0] != '\0' ? detail : curl_easy_strerror(code);
  const char* redirect = nullptr;
  curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (code != CURLE_OK) exchange.response.failure = reason.substr(0, reason.find_first_of("\r\n"));
  if (code == CURLE_OK && redirect != nullptr) exchange.response.redirect = redirect;
  curl_off_t seconds = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &seconds);
  exchange.response.retry_after = std::chrono::seconds(seconds);
  curl_easy_reset(handle);  // The handle outlives the locals that it points to.
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  return std::move(exchange.response);
}

std::string escape_url(std::string_view text, std::string_view keep) {
  constexpr std::string_view kUnreserved =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~";
  std::string escaped;
  for (const char c : text) {
    if (kUnreserved.find(c) != std::string_view::npos || keep.find(c) != std::string_view::npos) {
      escaped += c;
    } else {
      escaped += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return escaped;
}

}  // namespace torchsmash::hub
