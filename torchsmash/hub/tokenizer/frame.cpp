#include "torchsmash/hub/tokenizer/frame.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {
namespace {

using Frame = std::vector<FramePiece>;

FramePiece special_piece(const nlohmann::json& id, const nlohmann::json& name, int64_t type = 0) {
  if (!id.is_number_unsigned()) fail("tokenizer.json: the token {} has no valid id", shown(name));
  return {.token = id.get<int64_t>(), .type = type};
}

Frame template_frame(const nlohmann::json& step, bool is_pair) {
  Frame frame;
  for (const nlohmann::json& piece : step.at(is_pair ? "pair" : "single")) {
    if (piece.contains("Sequence")) {
      const nlohmann::json& text = piece.at("Sequence");
      frame.push_back({.text = is_pair && member(text, "id") == "B" ? 1 : 0,
                       .type = count_in(text, "type_id", 0)});
      continue;
    }
    const nlohmann::json& token = piece.at("SpecialToken");
    const std::string name = token.at("id");
    for (const nlohmann::json& id : step.at("special_tokens").at(name).at("ids")) {
      constexpr size_t kLongest = 1024;
      if (frame.size() >= kLongest)
        fail("tokenizer.json puts more than {} tokens around a text", kLongest);
      frame.push_back(special_piece(id, name, count_in(token, "type_id", 0)));
    }
  }
  return frame;
}

Frame frame_of_step(const nlohmann::json& step, bool is_pair) {
  const std::string type = step.at("type");
  if (type == "TemplateProcessing") return template_frame(step, is_pair);
  if (type != "BertProcessing" && type != "RobertaProcessing")
    fail("tokenizer.json: the post_processor {:?} is not supported", type);
  const FramePiece start = special_piece(step.at("cls").at(1), "cls");
  const FramePiece end = special_piece(step.at("sep").at(1), "sep");
  if (!is_pair) return {start, {}, end};
  if (type == "RobertaProcessing") return {start, {}, end, end, {.text = 1}, end};
  return {start, {}, end, {.text = 1, .type = 1}, {.token = end.token, .type = 1}};
}

}  // namespace

Frame frame_of(const nlohmann::json& post_processor, bool is_pair) {
  std::vector<nlohmann::json> steps = steps_of(post_processor, "processors");
  // That step only adjusts offsets.
  std::erase_if(steps, [](const nlohmann::json& step) { return step.at("type") == "ByteLevel"; });
  if (steps.size() > 1) fail("tokenizer.json: only one post_processor may add tokens");
  if (!steps.empty()) return frame_of_step(steps[0], is_pair);
  return is_pair ? Frame{{}, {.text = 1, .type = 1}} : Frame(1);
}

}  // namespace torchsmash::hub
