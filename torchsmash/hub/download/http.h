#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <chrono>
#include "torchsmash/hub/download/environment.h"

namespace torchsmash::hub {

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  ///< The names are in lower case.
  std::string redirect;                        ///< The absolute target of a redirect.
  std::chrono::seconds retry_after = {};       ///< The server's Retry-After delay.
  /// Says why the request failed, if it did. Part of the body may have arrived by then.
  std::string failure;

  /// Returns an empty string if there is no such header.
  std::string header(const std::string& name) const;

  /// Returns whether the body is the range of the file that starts at `offset`.
  bool resumes_at(int64_t offset) const;
};

/// Receives each chunk of a successful response's body, and empty chunks while the server is idle.
using BodySink = std::function<void(const HttpResponse&, std::string_view)>;

/// Makes requests over reused connections. Only the endpoint's own origin is given the token.
class HttpClient {
 public:
  static constexpr int kMaxRedirects = 10;

  explicit HttpClient(Environment environment);

  /// Sends a HEAD request. It follows no redirect, because the hub describes a file in the
  /// redirect's headers.
  HttpResponse head(const std::string& url) { return send(url, 0, nullptr); }

  /// Asks for the bytes from `offset` on, through redirects. An exception from `sink` propagates.
  HttpResponse get(const std::string& url, int64_t offset, const BodySink& sink);

  /// Returns the endpoint's scheme, host and port. It has no password, so it is safe for messages.
  const std::string& origin() const { return origin_; }

 private:
  /// Sends a GET request, or a HEAD request if `sink` is null.
  HttpResponse send(const std::string& url, int64_t offset, const BodySink* sink);

  Environment environment_;
  std::unique_ptr<void, void (*)(void*)> handle_;
  std::string origin_;
};

/// Percent-encodes all but unreserved characters and those in `keep`.
std::string escape_url(std::string_view text, std::string_view keep = {});

}  // namespace torchsmash::hub
