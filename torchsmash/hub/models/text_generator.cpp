#include "torchsmash/hub/models/text_generator.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"

namespace torchsmash::hub {
namespace {

/// Returns a place along the last axis, with a chance in proportion to its weight.
at::Tensor draw_from(const at::Tensor& weights, at::Generator& generator) {
  const at::Tensor cumulative = weights.cumsum(-1);
  return at::searchsorted(cumulative, at::rand({weights.size(0), 1}, generator, at::kDouble) *
                                          cumulative.slice(-1, -1));
}

}  // namespace

void check_sampling(const GenerateOptions& options) {
  if (options.max_tokens < 1) fail("max_tokens must be at least 1, not {}", options.max_tokens);
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    fail("the temperature must be zero or more, not {}", options.temperature);
  if (options.top_k < 0) fail("top_k must be zero or more, not {}", options.top_k);
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1)
    fail("top_p must be above 0 and at most 1, not {}", options.top_p);
  if (!std::isfinite(options.repetition_penalty) || options.repetition_penalty <= 0)
    fail("the repetition penalty must be positive, not {}", options.repetition_penalty);
}

at::Tensor sample_tokens(const LanguageModel& model, const at::Tensor& logits,
                         const GenerateOptions& options, const std::vector<int64_t>& seen,
                         at::Generator& generator) {
  const c10::InferenceMode inference;
  at::Tensor scores = logits.to(at::kCPU, at::kFloat);
  if (const double penalty = options.repetition_penalty; penalty != 1) {
    const at::Tensor places = at::tensor(seen);
    const at::Tensor own = scores.index_select(1, places);
    scores = scores.index_copy(1, places, at::where(own.lt(0), own * penalty, own / penalty));
  }
  const auto [best, likeliest] = scores.max(-1, /*keepdim=*/true);
  if (!std::isfinite(best.sum().item<double>()))
    fail("{} returns NaN or infinity{}", model.name(),
         logits.scalar_type() == at::kHalf ? " in f16; the dtype bf16 has a wider range" : "");
  if (options.temperature == 0) return likeliest;
  const auto weights_of = [&](const at::Tensor& some) {
    return ((some - best).to(at::kDouble) / options.temperature).exp();
  };
  if (options.top_k == 0 && options.top_p == 1) return draw_from(weights_of(scores), generator);
  const auto [sorted, tokens] =
      scores.topk(options.top_k == 0 ? scores.size(1) : std::min(options.top_k, scores.size(1)));
  const at::Tensor weights = weights_of(sorted);
  const at::Tensor likelier = weights.cumsum(-1) - weights;
  return tokens.gather(
      1, draw_from(weights * likelier.lt(options.top_p * weights.sum(-1, /*keepdim=*/true)),
                   generator));
}

at::Tensor TextGenerator::logits_after(const std::vector<int64_t>& ids) {
  if (cached_.empty() || ids.size() <= cached_.size() ||
      !std::equal(cached_.begin(), cached_.end(), ids.begin())) {
    step_ = model_.network().start_sequence();
    cached_.clear();
  }
  const at::IntArrayRef fresh = at::IntArrayRef(ids).slice(cached_.size());
  at::Tensor logits = step_(at::tensor(fresh).unsqueeze(0));
  cached_.insert(cached_.end(), fresh.begin(), fresh.end());
  return logits;
}

Generation TextGenerator::generate(std::vector<int64_t> ids, const std::vector<int64_t>& end_tokens,
                                   const GenerateOptions& options, bool starts_new_text) {
  check_sampling(options);
  const Tokenizer& tokenizer = *model_.tokenizer();
  Generation result{.prompt_tokens = std::ssize(ids)};
  const int64_t room = model_.network().context_length() - result.prompt_tokens + 1;
  at::Generator generator = at::detail::createCPUGenerator(options.seed);
  double decode_seconds = 0;
  for (int64_t steps = 0; steps == 0 || steps < std::min(options.max_tokens, room); ++steps) {
    const Stopwatch step;
    const auto token =
        sample_tokens(model_, logits_after(ids), options, ids, generator).item<int64_t>();
    (steps == 0 ? result.prompt_seconds : decode_seconds) += step.seconds();
    if (steps > 0) result.tokens_per_second = static_cast<double>(steps) / decode_seconds;
    if (options.stop_at_end_token && std::ranges::count(end_tokens, token) > 0) break;
    ids.push_back(token);
    result.tokens.push_back(token);
    // A token's text can depend on whether one comes before it.
    const std::span last = std::span(ids).last(steps == 0 && starts_new_text ? 1 : 2);
    std::string piece = tokenizer.decode(last);
    piece.erase(0, tokenizer.decode(last.first(last.size() - 1)).size());
    result.text += piece;
    if (options.on_text) options.on_text(piece);
  }
  return result;
}

}  // namespace torchsmash::hub
