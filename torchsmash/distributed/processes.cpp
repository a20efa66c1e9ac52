#include "torchsmash/distributed/processes.h"

#include <charconv>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#ifdef TORCHSMASH_HAS_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/distributed/collectives.h"

namespace torchsmash {
namespace {

constexpr std::chrono::minutes kPatienceToJoin{5};

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return std::string(trim(value == nullptr ? "" : value));
}

std::string required(const char* name) {
  std::string value = variable(name);
  if (value.empty()) fail("WORLD_SIZE asks for several processes, but {} is not set", name);
  return value;
}

int number_in(const char* name, int least, int most) {
  const std::string text = required(name);
  const char* const end = text.data() + text.size();
  int number = 0;
  if (std::from_chars(text.data(), end, number) != std::from_chars_result{end} || number < least ||
      number > most)
    fail("{} must be {} to {}, not {:?}", name, least, most, text);
  return number;
}

/// Opens the rendezvous store. torchrun may be serving one already.
c10::intrusive_ptr<c10d::Store> open_store(const std::string& host, int port, int rank, int size) {
  c10d::TCPStoreOptions options;
  options.port = port;
  if (variable("TORCHELASTIC_USE_AGENT_STORE") != "True") {
    options.isServer = rank == 0;
    options.numWorkers = size;
  }
  options.timeout = kPatienceToJoin;
  options.multiTenant = true;
  return c10::make_intrusive<c10d::PrefixStore>(
      "torchsmash" + variable("TORCHELASTIC_RESTART_COUNT"),
      c10::make_intrusive<c10d::TCPStore>(host, options));
}

Processes join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
               [[maybe_unused]] c10::Device device) {
#ifdef TORCHSMASH_HAS_NCCL
  if (device.is_cuda()) return Processes(c10::make_intrusive<NcclGroup>(store, rank, size), device);
#endif
  return Processes(c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, size, c10d::ProcessGroupGloo::Options::create_default()));
}

}  // namespace

Processes::Processes(const c10::intrusive_ptr<c10d::Backend>& backend, c10::Device device)
    : backend_(backend.get(), [owner = backend](c10d::Backend*) {}), device_(device) {
  if (!backend) fail("the group of processes is null");
  rank_ = backend->getRank();
  size_ = backend->getSize();
}

Processes Processes::from_environment(c10::Device device) {
  const int size = variable("WORLD_SIZE").empty() ? 1 : number_in("WORLD_SIZE", 1, 1 << 16);
  if (size == 1) return {};
  const int rank = number_in("RANK", 0, size - 1);
  const std::string host = required("MASTER_ADDR");
  const int port = number_in("MASTER_PORT", 1, UINT16_MAX);
  try {
    Processes all = join(open_store(host, port, rank, size), rank, size, device);
    Collectives(all).meet();  // None may end while another still needs the store.
    return all;
  } catch (const std::exception& error) {
    fail_system("process {} of {} cannot join the others at {}:{}: {}", rank, size, host, port,
                first_line(error));
  }
}

}  // namespace torchsmash
