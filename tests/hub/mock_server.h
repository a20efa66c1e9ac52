#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace torchsmash::testing {

struct Request {
  std::string method;
  std::string path;
  std::string authorization;
  std::string range;
};

struct Response {
  int status = 200;
  std::map<std::string, std::string> headers = {};
  std::string body = {};
  std::optional<size_t> drop_after = {};  ///< Sends only this many bytes of the body.
  bool stalls = false;                    ///< Then stays silent until the client hangs up.
  bool tells_length = true;
};

/// An HTTP server on a free port of 127.0.0.1. It takes one request on each connection.
class MockServer {
 public:
  using Handler = std::function<Response(const Request&)>;

  /// `handler` runs on the server's thread.
  explicit MockServer(Handler handler);
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer();

  const std::string& url() const { return url_; }

  /// The requests since the last call.
  std::vector<Request> take_requests();

 private:
  void serve(int connection);

  Handler handler_;
  int listener_ = -1;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace torchsmash::testing
