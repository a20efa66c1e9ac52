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
  std::map<std::string, std::string> headers;  ///< By lower-case name.
  std::string redirect;                        ///< The absolute target of a redirect.
  std::chrono::seconds retry_after = {};       ///< How long a busy server asks to be left alone.
  std::string failure;  ///< Why the exchange broke off, if it did. A body may have begun by then.

  /// Empty when there is no such header.
  std::string header(const std::string& name) const;

  /// Whether the body is the part of a file from `offset` on.
  bool resumes_at(int64_t offset) const;
};

/// Takes each piece of a successful body, and empty ones while the server is silent.
using BodySink = std::function<void(const HttpResponse&, std::string_view)>;

/// Makes requests over reused connections. Only the endpoint's own origin is given the token.
class HttpClient {
 public:
  static constexpr int kMaxRedirects = 10;

  explicit HttpClient(Environment environment);

  /// Follows no redirect, because the hub describes a file in the redirect's headers.
  HttpResponse head(const std::string& url);

  /// Asks for the bytes from `offset` on, through redirects. An exception from `sink` propagates.
  HttpResponse get(const std::string& url, int64_t offset, const BodySink& sink);

  /// The scheme, host and port of the endpoint, with no password, so it is fit for messages.
  const std::string& origin() const { return origin_; }

 private:
  /// A HEAD request when `sink` is null.
  HttpResponse send(const std::string& url, int64_t offset, const BodySink* sink);

  Environment environment_;
  std::unique_ptr<void, void (*)(void*)> handle_;
  std::string origin_;
};

/// Percent-encodes all but unreserved characters and those in `keep`.
std::string escape_url(std::string_view text, std::string_view keep = {});

}  // namespace torchsmash::hub
