#include "torchsmash/hub/speech/decoding.h"

#include <ATen/ATen.h>

#include <numeric>
#include <ranges>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash::hub {
namespace {

struct Hypothesis {
  std::vector<int64_t> tokens;
  double log_probability = 0;

  double mean_log_probability() const {
    return log_probability / static_cast<double>(tokens.size() + 1);
  }
};

/// Timestamps start the text, come in pairs between its segments, and never go back.
void apply_timestamp_rules(const WhisperTokens& special, const std::vector<int64_t>& tokens,
                           const at::Tensor& logits) {
  const int64_t zero = special.first_timestamp();
  const auto forbid = [&](int64_t first, int64_t end) {
    logits.slice(0, first, end).fill_(-INFINITY);
  };
  const auto is_time = [&](int64_t token) { return token >= zero; };
  forbid(special.no_timestamps, zero);
  if (tokens.empty()) {
    forbid(0, zero);
    return forbid(zero + special.latest_first_timestamp + 1, INT64_MAX);
  }
  const bool closes = is_time(tokens.back()) && tokens.size() > 1 && !is_time(tokens.end()[-2]);
  if (is_time(tokens.back())) closes ? forbid(0, special.end) : forbid(zero, INT64_MAX);
  const auto last = std::find_if(tokens.rbegin(), tokens.rend(), is_time);
  if (last != tokens.rend()) forbid(zero, *last + (closes ? 0 : 1));
  // Neighbouring times share the probability that a timestamp comes at all.
  if (logits.slice(0, zero).logsumexp(0).gt(logits.slice(0, 0, zero).max()).item<bool>())
    forbid(0, zero);
}

/// The beam search of one window. With one beam it is greedy decoding.
struct BeamSearch {
  /// `scores` and `tokens` [live hypotheses, beams + 1] hold the likeliest continuations. Returns
  /// the hypothesis that each new live one continues.
  std::vector<int64_t> advance(const at::Tensor& scores, const at::Tensor& tokens,
                               int64_t end_token) {
    const int64_t choices = scores.size(1);
    const auto total = [&, data = scores.data_ptr<float>()](int64_t i) {
      return live[i / choices].log_probability + data[i];
    };
    std::vector<int64_t> order(scores.numel());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), total);
    std::vector<Hypothesis> next;
    std::vector<int64_t> parents;
    for (const int64_t i : order) {
      if (std::ssize(next) == choices - 1) break;
      Hypothesis longer{live[i / choices].tokens, total(i)};
      if (const int64_t token = tokens.data_ptr<int64_t>()[i]; token == end_token) {
        finished.push_back(std::move(longer));
      } else {
        longer.tokens.push_back(token);
        next.push_back(std::move(longer));
        parents.push_back(i / choices);
      }
    }
    live = std::move(next);
    return parents;
  }

  bool is_done() const { return finished.size() >= live.size(); }

  const Hypothesis& best() const {
    return *std::ranges::max_element(finished.empty() ? live : finished, {},
                                     &Hypothesis::mean_log_probability);
  }

  std::vector<Hypothesis> live = std::vector<Hypothesis>(1);
  std::vector<Hypothesis> finished;
};

/// Runs the searches of a batch of windows in step, and drops each from the batch when it is done.
class WindowDecoder {
 public:
  WindowDecoder(Whisper& network, const WhisperTokens& special, const at::Tensor& features)
      : network_(network),
        special_(special),
        memory_(network.listen(features)),
        searches_(features.size(0)),
        active_(features.size(0)) {
    std::iota(active_.begin(), active_.end(), 0);
  }

  /// `ids` has the same number of tokens for each row.
  at::Tensor feed(const std::vector<int64_t>& ids) {
    const int64_t rows = std::ssize(active_) * std::ssize(searches_[active_[0]].live);
    at::Tensor logits =
        network_.next_logits(at::tensor(ids).view({rows, -1}), memory_).to(at::kCPU, at::kFloat);
    if (!std::isfinite(logits.sum().item<double>())) fail("the model returns NaN or infinity");
    return logits;
  }

  /// `logits` are those after the prompts.
  const std::vector<BeamSearch>& search(at::Tensor logits, int64_t beams, bool with_timestamps) {
    while (true) {
      forbid_tokens(logits, with_timestamps);
      const auto [scores, tokens] = logits.log_softmax(1).topk(beams + 1);
      const std::vector<int64_t> ids = advance(scores, tokens);
      if (ids.empty() || memory_.tokens.length() + 1 >= network_.context_length()) return searches_;
      logits = feed(ids);
    }
  }

 private:
  void forbid_tokens(const at::Tensor& logits, bool with_timestamps) const {
    int64_t row = 0;
    for (const int64_t window : active_) {
      for (const Hypothesis& hypothesis : searches_[window].live) {
        const at::Tensor own = logits[row++];
        auto* const values = own.data_ptr<float>();
        for (const int64_t token : special_.suppressed) values[token] = -INFINITY;
        for (const int64_t token : special_.suppressed_first) {
          if (hypothesis.tokens.empty()) values[token] = -INFINITY;
        }
        if (with_timestamps) apply_timestamp_rules(special_, hypothesis.tokens, own);
      }
    }
  }

  /// Returns the next token of each row that is left.
  std::vector<int64_t> advance(const at::Tensor& scores, const at::Tensor& tokens) {
    const int64_t width = scores.size(0) / std::ssize(active_);
    std::vector<int64_t> places;
    std::vector<int64_t> rows;
    std::vector<int64_t> ids;
    for (int64_t place = 0; place < std::ssize(active_); ++place) {
      BeamSearch& search = searches_[active_[place]];
      const int64_t first = place * width;
      const std::vector<int64_t> parents = search.advance(
          scores.narrow(0, first, width), tokens.narrow(0, first, width), special_.end);
      if (search.is_done()) continue;
      active_[places.size()] = active_[place];
      places.push_back(place);
      for (const int64_t parent : parents) rows.push_back(first + parent);
      for (const Hypothesis& hypothesis : search.live) ids.push_back(hypothesis.tokens.back());
    }
    if (places.size() < active_.size()) {
      for (CrossAttention& layer : memory_.sound) layer.select(at::tensor(places));
    }
    active_.resize(places.size());
    if (!std::ranges::equal(rows, std::views::iota(int64_t{0}, scores.size(0))))
      memory_.tokens.select(at::tensor(rows));
    return ids;
  }

  Whisper& network_;
  const WhisperTokens& special_;
  Whisper::Memory memory_;
  std::vector<BeamSearch> searches_;
  std::vector<int64_t> active_;  ///< The window at each place of the batch.
};

std::optional<int64_t> likeliest_language(const WhisperTokens& special, const at::Tensor& logits) {
  if (special.languages.empty()) return std::nullopt;
  const float* const values = logits.data_ptr<float>();
  return std::ranges::max(special.languages | std::views::values, {},
                          [&](int64_t token) { return values[token]; });
}

}  // namespace

WhisperTokens::WhisperTokens(const Settings& generation, int64_t vocabulary_size)
    : start(generation.integer("decoder_start_token_id")),
      end(generation.integer("eos_token_id")),
      no_timestamps(generation.size("no_timestamps_token_id", {}, vocabulary_size - 2)),
      suppressed(generation.tokens("suppress_tokens")),
      suppressed_first(generation.tokens("begin_suppress_tokens")),
      latest_first_timestamp(std::min(
          vocabulary_size, generation.integer("max_initial_timestamp_index", vocabulary_size))) {
  const Settings ids = generation.section("lang_to_id");
  for (const std::string& name : ids.keys()) {
    if (!name.starts_with("<|") || !name.ends_with("|>"))
      ids.refuse(name, "under a name such as <|en|>");
    languages[name.substr(2, name.size() - 4)] = ids.integer(name);
  }
  if (!generation.flag("is_multilingual", true)) languages.clear();
  if (!languages.empty()) transcribe = generation.section("task_to_id").integer("transcribe");
  const auto is_unknown = [&](int64_t token) { return token < 0 || token >= vocabulary_size; };
  if (std::ranges::any_of(std::array{start, end, transcribe}, is_unknown) ||
      std::ranges::any_of(suppressed, is_unknown) ||
      std::ranges::any_of(suppressed_first, is_unknown) ||
      std::ranges::any_of(languages | std::views::values, is_unknown))
    fail("generation_config.json names a token that is not among the model's {}", vocabulary_size);
}

std::optional<int64_t> WhisperTokens::language_token(const std::string& code) const {
  const std::string name = normalized(code);
  if (languages.empty()) {
    if (name != "en") fail("the model knows only English, \"en\", and not {:?}", code);
    return std::nullopt;
  }
  if (!languages.contains(name))
    fail("the language must be one of the codes {}, not {:?}",
         fmt::join(languages | std::views::keys, ", "), code);
  return languages.at(name);
}

std::string WhisperTokens::language_code(std::optional<int64_t> token) const {
  const auto found =
      std::ranges::find_if(languages, [&](const auto& item) { return item.second == token; });
  return found == languages.end() ? "en" : found->first;
}

bool is_silent(const at::Tensor& sound) {
  constexpr double kPeak = 1e-4;  // -80 dBFS, which is above the dither of 16 bits.
  return sound.abs().max().item<double>() <= kPeak;
}

std::vector<DecodedWindow> decode_windows(Whisper& network, const WhisperTokens& tokens,
                                          const at::Tensor& features,
                                          const std::vector<std::optional<int64_t>>& languages,
                                          int64_t beams, bool with_timestamps) {
  // These thresholds are those of Radford et al. 2022.
  constexpr double kLikelySilent = 0.6;
  constexpr double kUnsureLogProbability = -1;
  const c10::InferenceMode inference;
  WindowDecoder decoder(network, tokens, features);
  std::vector<DecodedWindow> windows(languages.size());
  const std::vector<int64_t> starts(windows.size(), tokens.start);
  const at::Tensor first = decoder.feed(starts);
  const at::Tensor silence = first.softmax(1).select(1, tokens.no_speech());
  std::vector<int64_t> prompts;
  for (int64_t i = 0; i < std::ssize(windows); ++i) {
    DecodedWindow& window = windows[i];
    window.language = languages[i] ? languages[i] : likeliest_language(tokens, first[i]);
    window.prompt = {tokens.start};
    if (window.language)
      window.prompt.insert(window.prompt.end(), {*window.language, tokens.transcribe});
    if (!with_timestamps) window.prompt.push_back(tokens.no_timestamps);
    prompts.insert(prompts.end(), window.prompt.begin() + 1, window.prompt.end());
  }
  const std::vector<BeamSearch>& searches =
      decoder.search(prompts.empty() ? first : decoder.feed(prompts), beams, with_timestamps);
  for (int64_t i = 0; i < std::ssize(windows); ++i) {
    const Hypothesis& best = searches[i].best();
    windows[i].tokens = best.tokens;
    windows[i].is_speechless =
        silence[i].item<double>() > kLikelySilent &&
        (best.mean_log_probability() < kUnsureLogProbability || searches[i].finished.empty());
  }
  return windows;
}

}  // namespace torchsmash::hub
