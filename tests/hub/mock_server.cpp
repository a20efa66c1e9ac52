#include "tests/hub/mock_server.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <sstream>
#include <string_view>
#include <system_error>
#include <utility>

namespace torchsmash::testing {
namespace {

std::string header(const std::string& head, const std::string& name) {
  const std::string start = "\r\n" + name + ": ";
  const size_t found = head.find(start);
  if (found == std::string::npos) return {};
  const size_t begin = found + start.size();
  return head.substr(begin, head.find("\r\n", begin) - begin);
}

/// Returns false once the client has hung up.
bool receive(int connection, std::string& bytes) {
  std::array<char, 4096> buffer = {};
  const ssize_t count = ::recv(connection, buffer.data(), buffer.size(), 0);
  if (count > 0) bytes.append(buffer.data(), count);
  return count > 0;
}

void send_all(int connection, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::send(connection, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0) return;
    bytes.remove_prefix(count);
  }
}

}  // namespace

MockServer::MockServer(Handler handler)
    : handler_(std::move(handler)), listener_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (::bind(listener_, generic, size) != 0 || ::listen(listener_, SOMAXCONN) != 0 ||
      ::getsockname(listener_, generic, &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start the mock server");
  }
  url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (!stopping_) {
      const int connection = ::accept(listener_, nullptr, nullptr);
      if (connection < 0) continue;
      serve(connection);
      ::close(connection);
    }
  });
}

MockServer::~MockServer() {
  stopping_ = true;
  ::shutdown(listener_, SHUT_RDWR);  // Wakes the thread from accept.
  thread_.join();
  ::close(listener_);
}

std::vector<Request> MockServer::take_requests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::serve(int connection) {
  std::string head;
  while (head.find("\r\n\r\n") == std::string::npos) {
    if (!receive(connection, head)) return;
  }
  Request request;
  std::istringstream(head) >> request.method >> request.path;
  request.authorization = header(head, "Authorization");
  request.range = header(head, "Range");
  {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
  }

  const Response response = handler_(request);
  std::ostringstream reply;
  reply << "HTTP/1.1 " << response.status << " Mock\r\nConnection: close\r\n";
  if (response.tells_length) reply << "Content-Length: " << response.body.size() << "\r\n";
  for (const auto& [name, value] : response.headers) reply << name << ": " << value << "\r\n";
  reply << "\r\n";
  if (request.method != "HEAD") {
    reply << response.body.substr(0, response.drop_after.value_or(std::string::npos));
  }
  send_all(connection, reply.str());
  if (response.stalls) receive(connection, head);
}

}  // namespace torchsmash::testing
