#include "torchsmash/runtime/batcher.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include <unistd.h>
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/runtime/caller_state.h"
#include "torchsmash/runtime/merged_call.h"

namespace torchsmash {
namespace {

using Clock = std::chrono::steady_clock;

struct Call {
  CallInputs inputs;
  Clock::time_point deadline;
  bool is_inference = c10::InferenceMode::is_enabled();
  CallerState caller = {};
  std::promise<c10::IValue> result = {};
};

using Calls = std::vector<std::shared_ptr<Call>>;

/// Batches of one kind are taken to have outputs of one form.
using Kind = std::pair<std::vector<int64_t>, bool>;

Kind kind_of(const CallInputs& inputs, bool is_padded) {
  Kind kind = {{}, is_padded};
  for (const at::Tensor& input : inputs) kind.first.push_back(input.defined() ? input.dim() : -1);
  return kind;
}

}  // namespace

/// One thread runs all batches, since each calling thread would bring a thread pool of its own.
class Batcher::Worker {
 public:
  Worker(Function function, const BatcherOptions& options)
      : function_(std::move(function)), options_(options), thread_([this] { serve(); }) {}

  ~Worker() {
    {
      const std::scoped_lock lock(mutex_);
      is_ending_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  c10::IValue submit(CallInputs inputs) {
    if (std::this_thread::get_id() == thread_.get_id())
      fail("a batcher's function calls that batcher");
    const std::chrono::duration<double, std::milli> wait(options_.max_wait);
    const auto call = std::make_shared<Call>(
        Call{std::move(inputs), Clock::now() + std::chrono::duration_cast<Clock::duration>(wait)});
    std::future<c10::IValue> result = call->result.get_future();
    {
      const std::scoped_lock lock(mutex_);
      waiting_.push_back(call);
      ++counts_.calls;
    }
    changed_.notify_one();
    return result.get();
  }

  /// Threads do not survive a fork.
  bool is_inherited() const { return process_ != ::getpid(); }
  std::unique_ptr<Worker> successor() const {
    return std::make_unique<Worker>(function_, options_);
  }

  Counts counts() const {
    const std::scoped_lock lock(mutex_);
    return counts_;
  }

 private:
  /// The oldest call with those that can join it, and whether it has no room for more.
  std::pair<Calls, bool> next_batch() const {
    const Call& oldest = *waiting_.front();
    Calls batch = {waiting_.front()};
    int64_t samples = samples_in_call(oldest.inputs);
    bool is_full = samples == 0;
    for (const auto& call : std::span(waiting_).subspan(1)) {
      if (call->is_inference != oldest.is_inference ||
          call->caller.streams != oldest.caller.streams ||
          !can_merge(oldest.inputs, call->inputs, options_.pad))
        continue;
      const int64_t more = samples_in_call(call->inputs);
      is_full = is_full || samples + more > options_.max_batch;
      if (samples + more > options_.max_batch) continue;
      samples += more;
      batch.push_back(call);
    }
    return {batch, is_full || samples >= options_.max_batch};
  }

  void serve() {
    at::init_num_threads();
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return is_ending_ || !waiting_.empty(); });
      if (waiting_.empty()) return;
      changed_.wait_until(lock, waiting_.front()->deadline, [&] { return next_batch().second; });
      Calls batch = next_batch().first;
      std::erase_if(waiting_,
                    [&](const auto& call) { return std::ranges::count(batch, call) > 0; });
      lock.unlock();
      std::ranges::sort(batch, {}, [](const auto& call) { return length_of_call(call->inputs); });
      answer(batch);
      lock.lock();
    }
  }

  void answer(std::span<const std::shared_ptr<Call>> batch) {
    std::vector<c10::IValue> results;
    try {
      const CallerState::Guard as_caller(batch[0]->caller);
      const at::NoGradGuard no_grad;
      std::vector<const CallInputs*> calls;
      for (const auto& call : batch) calls.push_back(&call->inputs);
      results = run_merged(calls);
    } catch (...) {
      if (batch.size() == 1) return batch[0]->result.set_exception(std::current_exception());
    }
    for (size_t i = 0; i < results.size(); ++i) batch[i]->result.set_value(std::move(results[i]));
    if (!results.empty()) return;
    count(&Counts::retries);
    answer(batch.first(batch.size() / 2));
    answer(batch.subspan(batch.size() / 2));
  }

  /// Takes calls that are sorted by length. Gives nothing for those that must run alone.
  std::vector<c10::IValue> run_merged(std::span<const CallInputs* const> calls) {
    const CallInputs* const shortest = calls.front();
    if (calls.size() == 1) return {run(*shortest)};
    const bool is_padded = length_of_call(*shortest) != length_of_call(*calls.back());
    const Kind kind = kind_of(*shortest, is_padded);
    if (known_.contains(kind) && !known_.at(kind)) return {};
    if (const size_t shorter = count_much_shorter(calls); shorter > 0) {
      // Both parts are answered at once, so that their callers' next calls meet in one batch.
      std::vector<c10::IValue> results = run_merged(calls.first(shorter));
      std::ranges::move(run_merged(calls.subspan(shorter)), std::back_inserter(results));
      if (results.size() < calls.size()) return {};
      return results;
    }
    const CallInputs merged = merge_calls(calls);
    const c10::IValue output = run(merged);
    // One output's sizes cannot tell: two layers' states may look like two samples, and a pooled
    // output may be as wide as the inputs are long.
    if (!known_.contains(kind) ||
        (is_padded && !known_.at(kind)->covers(*shortest, merged, output))) {
      const c10::IValue alone = run(merge_calls({&shortest, 1}));
      std::optional<OutputForm>& form = known_[kind];
      form.reset();  // So it stays if the comparison throws.
      form = compare_outputs(*shortest, alone, merged, output);
    }
    return share_out(output, calls, is_padded ? &*known_.at(kind) : nullptr);
  }

  c10::IValue run(CallInputs inputs) {
    count(&Counts::runs);
    return function_(std::move(inputs));
  }

  void count(int64_t Counts::* field) {
    const std::scoped_lock lock(mutex_);
    ++(counts_.*field);
  }

  Function function_;
  BatcherOptions options_;
  std::map<Kind, std::optional<OutputForm>> known_;  ///< Empty if outputs cannot be split.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Calls waiting_;
  Counts counts_;
  bool is_ending_ = false;
  pid_t process_ = ::getpid();
  std::thread thread_;
};

std::optional<BatcherOptions> BatcherOptions::saved_in(const Attachments& attachments) {
  if (!attachments.contains(kBatcherAttachment)) return std::nullopt;
  try {
    const nlohmann::json saved = parse_json(attachments.at(kBatcherAttachment), kBatcherAttachment);
    return BatcherOptions{saved.at("max_batch"), saved.at("max_wait"), saved.at("pad")};
  } catch (const nlohmann::json::exception& error) {
    fail("the model's {} is damaged: {}", kBatcherAttachment, first_line(error));
  }
}

Batcher::Batcher(Function function, const BatcherOptions& options) {
  if (!function) fail("the batcher's function is empty");
  if (options.max_batch < 1) fail("max_batch must be 1 or more, not {}", options.max_batch);
  if (!(options.max_wait >= 0) || options.max_wait > kLongestWait)
    fail("max_wait must be 0 to {} milliseconds, not {}", kLongestWait, options.max_wait);
  worker_ = std::make_unique<Worker>(std::move(function), options).release();
}

// An inherited worker is never destroyed: its thread cannot be joined, and its lock may be held.
Batcher::~Batcher() {
  if (!worker_.load()->is_inherited()) delete worker_.load();
}

Batcher::Worker& Batcher::worker() const {
  Worker* known = worker_;
  if (!known->is_inherited()) return *known;
  std::unique_ptr<Worker> own = known->successor();
  return worker_.compare_exchange_strong(known, own.get()) ? *own.release() : *known;
}

c10::IValue Batcher::forward(std::vector<at::Tensor> inputs) const {
  return worker().submit(std::move(inputs));
}

Batcher::Counts Batcher::counts() const { return worker().counts(); }

}  // namespace torchsmash
