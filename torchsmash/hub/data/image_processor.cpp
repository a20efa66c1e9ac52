#include <ATen/ATen.h>

#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/data/media_files.h"
#include "torchsmash/hub/data/processors.h"

namespace torchsmash::hub {
namespace {

using Size = std::array<int64_t, 2>;  // Height and width.

constexpr int64_t kLongestSide = 16384;

/// The values are PIL's resampling constants.
enum class Filter { kNearest = 0, kBilinear = 2, kBicubic = 3 };

/// Resizes, crops the centre, and normalizes, each only if its settings are there.
class ImageProcessor final : public ConfiguredProcessor {
 public:
  std::vector<at::Tensor> process(const std::vector<at::Tensor>& raw) const override {
    const at::Tensor& pixels = raw.at(0);
    const int64_t channels = std::max(mean.numel(), deviation.numel());
    if (pixels.scalar_type() != at::kByte || pixels.dim() != 4 ||
        (pixels.size(1) != 1 && pixels.size(1) != 3) || pixels.numel() == 0) {
      fail("an image processor takes uint8 [samples, 1 or 3, height, width], not {} of shape {}",
           c10::toString(pixels.scalar_type()), pixels.sizes().vec());
    }
    const at::Tensor images = cropped(resized(channels == 1 ? to_grey(pixels) : pixels));
    return {((images.to(at::kFloat) * scale - mean) / deviation).contiguous()};
  }

  void set_normalization(const Settings& settings, const std::string& mean_key,
                         const std::string& deviation_key,
                         const std::array<std::vector<double>, 2>& defaults, int64_t channels) {
    const auto read = [&](const std::string& key, const std::vector<double>& otherwise) {
      const at::Tensor values = at::tensor(settings.numbers(key, otherwise), at::kFloat);
      if (values.numel() != 1 && values.numel() != channels)
        settings.refuse(key, "a number, or one for each channel");
      return values.expand({channels}).view({-1, 1, 1});
    };
    mean = read(mean_key, defaults[0]);
    deviation = read(deviation_key, defaults[1]);
    if (deviation.le(0).any().item<bool>()) settings.refuse(deviation_key, "above zero");
  }

  int64_t short_side = 0;
  std::optional<Size> size;
  Filter filter = Filter::kBilinear;
  std::optional<Size> crop;
  bool rounds_to_even = false;  ///< Rounds an odd crop margin half to even, instead of down.
  double scale = 1.0 / 255;
  at::Tensor mean = at::zeros({3, 1, 1});
  at::Tensor deviation = at::ones({3, 1, 1});

 private:
  static at::Tensor to_grey(const at::Tensor& pixels) {
    if (pixels.size(1) == 1) return pixels;
    return (pixels * at::tensor({0.299F, 0.587F, 0.114F}).view({3, 1, 1}))
        .sum(1, true)
        .round()
        .to(at::kByte);
  }

  at::Tensor resized(const at::Tensor& pixels) const {
    Size target = size.value_or(Size{pixels.size(2), pixels.size(3)});
    if (short_side > 0) {
      const int64_t shorter = std::min(target[0], target[1]);
      for (int64_t& side : target) side = side * short_side / shorter;
    }
    if (target[0] > kMaxPixels / target[1])
      fail("an image of {} x {} would be resized to {} x {}, which is too large", pixels.size(2),
           pixels.size(3), target[0], target[1]);
    if (filter == Filter::kNearest) return at::_upsample_nearest_exact2d(pixels, target);
    // On bytes these round as PIL does.
    const at::Tensor packed = pixels.contiguous(at::MemoryFormat::ChannelsLast);
    return filter == Filter::kBicubic ? at::_upsample_bicubic2d_aa(packed, target, false)
                                      : at::_upsample_bilinear2d_aa(packed, target, false);
  }

  /// An image that is too small gets a black border.
  at::Tensor cropped(const at::Tensor& pixels) const {
    if (!crop) return pixels;
    std::vector<int64_t> borders;
    for (const int axis : {1, 0}) {
      const int64_t excess = pixels.size(2 + axis) - crop->at(axis);
      const double half = static_cast<double>(excess) / 2;
      const int64_t before = std::llrint(rounds_to_even ? half : std::floor(half));
      borders.insert(borders.end(), {-before, before - excess});
    }
    return at::constant_pad_nd(pixels, borders);
  }
};

/// The defaults of a transformers image processor class, for settings that its file omits.
struct Kind {
  std::string_view name;
  int64_t size;
  bool is_short_side;  ///< Whether a scalar `size` is the short side, or else a square's side.
  bool crops;
  Filter filter;
  std::array<std::vector<double>, 2> normalization;
};

Kind find_kind(const Settings& settings, const std::string& name) {
  const std::array<std::vector<double>, 2> halves = {{{0.5}, {0.5}}};
  const std::array<std::vector<double>, 2> clip = {
      {{0.48145466, 0.4578275, 0.40821073}, {0.26862954, 0.26130258, 0.27577711}}};
  const std::vector<Kind> kinds = {{"ViT", 224, false, false, Filter::kBilinear, halves},
                                   {"Siglip", 224, false, false, Filter::kBicubic, halves},
                                   {"DeiT", 256, false, true, Filter::kBicubic, halves},
                                   {"Beit", 224, false, false, Filter::kBicubic, halves},
                                   {"ConvNext", 384, true, false, Filter::kBicubic, halves},
                                   {"MobileNetV1", 256, true, true, Filter::kBilinear, halves},
                                   {"MobileNetV2", 256, true, true, Filter::kBilinear, halves},
                                   {"Bit", 224, true, true, Filter::kBicubic, clip},
                                   {"CLIP", 224, true, true, Filter::kBicubic, clip}};
  std::vector<std::string_view> names;
  for (const Kind& kind : kinds) {
    if (kind.name == name) return kind;
    names.push_back(kind.name);
  }
  settings.refuse(
      settings.has("image_processor_type") ? "image_processor_type" : "feature_extractor_type",
      fmt::format("that of Whisper, {}", fmt::join(names, ", ")));
}

Size size_of(const Settings& settings, const std::string& key, int64_t otherwise) {
  if (!settings.is_section(key)) {
    const int64_t side = settings.size(key, otherwise, kLongestSide);
    return {side, side};
  }
  const Settings size = settings.section(key);
  return {size.size("height", {}, kLongestSide), size.size("width", {}, kLongestSide)};
}

/// Returns the size to resize to, so that the centre crop then keeps `side`.
int64_t before_crop(const Settings& settings, double side) {
  const double share = settings.number("crop_pct", 0.875);
  if (share < 0.1 || share > 10) settings.refuse("crop_pct", "0.1 to 10");
  return std::max<int64_t>(1, static_cast<int64_t>(side / share));
}

void read_resize(const Settings& settings, const Kind& kind, ImageProcessor& processor) {
  const double filter = settings.numbers("resample", {static_cast<double>(kind.filter)})[0];
  if (filter != 0 && filter != 2 && filter != 3)
    settings.refuse("resample", "0 (nearest), 2 (bilinear) or 3 (bicubic)");
  processor.filter = static_cast<Filter>(static_cast<int>(filter));
  if (settings.is_section("size") && !settings.section("size").has("height")) {
    const Settings size = settings.section("size");
    if (size.has("longest_edge")) size.refuse("longest_edge", "absent");
    processor.short_side = size.size("shortest_edge", {}, kLongestSide);
  } else if (kind.is_short_side && !settings.is_section("size")) {
    processor.short_side = settings.size("size", kind.size, kLongestSide);
  } else {
    processor.size = size_of(settings, "size", kind.size);
  }
  const int64_t side = processor.short_side;
  if (kind.name != "ConvNext" || side == 0) return;
  // ConvNeXt crops for sizes below 384, and otherwise resizes to a square.
  (side < 384 ? processor.crop : processor.size) = Size{side, side};
  processor.short_side = side < 384 ? before_crop(settings, static_cast<double>(side)) : 0;
}

}  // namespace

std::shared_ptr<ConfiguredProcessor> image_processor(const Settings& settings,
                                                     const std::string& kind) {
  const Kind defaults = find_kind(settings, kind);
  auto processor = std::make_shared<ImageProcessor>();
  if (settings.flag("do_pad", false)) settings.refuse("do_pad", "false");
  if (settings.flag("do_resize", true)) read_resize(settings, defaults, *processor);
  if (settings.flag("do_center_crop", defaults.crops))
    processor->crop = size_of(settings, "crop_size", 224);
  processor->scale =
      settings.flag("do_rescale", true) ? settings.number("rescale_factor", processor->scale) : 1;
  if (settings.flag("do_normalize", true)) {
    const bool is_grey =
        settings.is_list("image_mean") && settings.numbers("image_mean", {}).size() == 1;
    processor->set_normalization(settings, "image_mean", "image_std", defaults.normalization,
                                 is_grey ? 1 : 3);
  }
  return processor;
}

std::shared_ptr<ConfiguredProcessor> timm_processor(const Settings& settings) {
  const std::vector<double> input = settings.numbers("input_size", {});
  const auto is_side = [](double side) { return side >= 1 && side <= kLongestSide; };
  if (input.size() != 3 || (input[0] != 1 && input[0] != 3) || !is_side(input[1]) ||
      !is_side(input[2]))
    settings.refuse("input_size", "1 or 3 channels, a height and a width");
  const Size scaled = {before_crop(settings, input[1]), before_crop(settings, input[2])};
  auto processor = std::make_shared<ImageProcessor>();
  if (settings.choice("crop_mode", {"center", "squash"}) == "squash") {
    processor->size = scaled;
  } else if (input[1] == input[2]) {
    processor->short_side = scaled[0];
  } else {
    settings.refuse("input_size", "square, unless crop_mode is squash");
  }
  const std::string filter = settings.choice("interpolation", {"bicubic", "bilinear", "nearest"});
  processor->filter = filter == "bicubic"    ? Filter::kBicubic
                      : filter == "bilinear" ? Filter::kBilinear
                                             : Filter::kNearest;
  processor->crop = Size{static_cast<int64_t>(input[1]), static_cast<int64_t>(input[2])};
  processor->rounds_to_even = true;
  processor->set_normalization(settings, "mean", "std",
                               {{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}}},
                               static_cast<int64_t>(input[0]));
  return processor;
}

}  // namespace torchsmash::hub
