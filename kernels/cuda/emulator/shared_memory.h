#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchsmash::kernels::cuda::emulator {

/// A block's shared memory. It judges by the barriers between two accesses, and not by their order,
/// so it finds a race whichever thread happens to run first.
class SharedMemory {
 public:
  static constexpr int kStart = 1024;

  SharedMemory(int bytes, int threads) : bytes_(bytes), words_(bytes / 4), fences_(threads) {}

  void read(int thread, int address, void* to, int bytes);
  void write(int thread, int address, const void* from, int bytes);

  /// From now until its `land`, nothing may touch the place of an asynchronous copy.
  void reserve(int thread, int address, int bytes);
  void land(int thread, int address, const void* from, int bytes);

  /// It sees a write only after its thread's `fence`.
  void read_for_warpgroup(int thread, int address, uint32_t& to);
  void fence(int thread) { ++fences_[thread]; }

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
    int fences = 0;  ///< That its writer had passed.
    bool awaits_copy = false;
  };

  Word* words_at(int address, int bytes);
  void check_apart(const Access& earlier, int thread) const;

  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  std::vector<int> fences_;
  int phase_ = 0;
};

}  // namespace torchsmash::kernels::cuda::emulator
