#include "kernels/cuda/emulator/shared_memory.h"

#include <cstring>
#include <span>

#include "kernels/cuda/emulator/emulator.h"

namespace torchsmash::kernels::cuda::emulator {

SharedMemory::Word* SharedMemory::words_at(int address, int bytes) {
  if (address < kStart || address - kStart + bytes > std::ssize(bytes_))
    throw Fault("an access of shared memory is out of range");
  if (address % bytes != 0) throw Fault("an access of shared memory is misaligned");
  return &words_[(address - kStart) / 4];
}

void SharedMemory::check_apart(const Access& earlier, int thread) const {
  if (earlier.phase == phase_ && earlier.thread != thread)
    throw Fault("two threads race on shared memory, with no barrier between them");
}

void SharedMemory::read(int thread, int address, void* to, int bytes) {
  for (Word& word : std::span(words_at(address, bytes), bytes / 4)) {
    if (word.awaits_copy) throw Fault("shared memory is read before its asynchronous copy lands");
    if (word.written.phase < 0) throw Fault("shared memory is read before it is written");
    check_apart(word.written, thread);
    word.read = {phase_,
                 word.read.phase != phase_ || word.read.thread == thread ? thread : kSeveral};
  }
  std::memcpy(to, &bytes_[address - kStart], bytes);
}

void SharedMemory::read_for_warpgroup(int thread, int address, uint32_t& to) {
  read(thread, address, &to, 4);
  if (const Word& word = *words_at(address, 4); word.fences == fences_[word.written.thread])
    throw Fault("wgmma reads shared memory whose writer has passed no fence");
}

void SharedMemory::reserve(int thread, int address, int bytes) {
  for (Word& word : std::span(words_at(address, bytes), bytes / 4)) {
    if (word.awaits_copy)
      throw Fault("shared memory is written before its asynchronous copy lands");
    check_apart(word.written, thread);
    check_apart(word.read, thread);
    word.awaits_copy = true;
  }
}

void SharedMemory::land(int thread, int address, const void* from, int bytes) {
  for (Word& word : std::span(words_at(address, bytes), bytes / 4))
    word = {.written = {phase_, thread}, .fences = fences_[thread]};
  std::memcpy(&bytes_[address - kStart], from, bytes);
}

void SharedMemory::write(int thread, int address, const void* from, int bytes) {
  reserve(thread, address, bytes);
  land(thread, address, from, bytes);
}

}  // namespace torchsmash::kernels::cuda::emulator
