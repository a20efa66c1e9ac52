#pragma once

#include <cstddef>
#include <vector>

namespace torchsmash::kernels::cuda::host_model {

/// A block's shared memory. It judges by the barriers between two accesses, and not by their order,
/// so it finds a race whichever thread happens to run first.
class SharedMemory {
 public:
  explicit SharedMemory(int bytes) : bytes_(bytes), words_(bytes / 4) {}

  void read(int thread, int address, void* to, int bytes);
  void write(int thread, int address, const void* from, int bytes);

  /// From now until its `land`, nothing may touch the place of an asynchronous copy.
  void reserve(int thread, int address, int bytes);
  void land(int thread, int address, const void* from, int bytes);

  void pass_barrier() { ++phase_; }

 private:
  static constexpr int kSeveral = -1;

  struct Access {
    int phase = -1;
    int thread = kSeveral;
  };

  struct Word {
    Access written;
    Access read;
    bool awaits_copy = false;
  };

  Word* words_at(int address, int bytes);
  void check_apart(const Access& earlier, int thread) const;

  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  int phase_ = 0;
};

}  // namespace torchsmash::kernels::cuda::host_model
