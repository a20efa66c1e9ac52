#include "torchsmash/weights/format/codec.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "torchsmash/base/fail.h"

// The built-in codecs, each made by its function `NAME_codec`.
#define TORCHSMASH_FOR_EACH_CODEC(X) X(symmetric) X(zero_point) X(offset) X(codebook) X(trellis)

namespace torchsmash {

#define TORCHSMASH_DECLARE_CODEC(name) Codec name##_codec();
TORCHSMASH_FOR_EACH_CODEC(TORCHSMASH_DECLARE_CODEC)

namespace {

std::deque<Codec>& codecs() {
#define TORCHSMASH_MAKE_CODEC(name) name##_codec(),
  static std::deque<Codec> all = {TORCHSMASH_FOR_EACH_CODEC(TORCHSMASH_MAKE_CODEC)};
  return all;
}

}  // namespace

const Codec* find_codec(std::string_view name) {
  const auto found = std::ranges::find(codecs(), name, &Codec::name);
  return found == codecs().end() ? nullptr : &*found;
}

// Files of version 1 name no codec.
const Codec& codec_of(const CompressedWeight& weight) {
  const std::string_view name = !weight.codec.empty()          ? std::string_view(weight.codec)
                                : weight.zero_points.defined() ? "zero_point"
                                : weight.offsets.defined()     ? "offset"
                                : weight.codebook.defined()    ? "codebook"
                                                               : "symmetric";
  const Codec* codec = find_codec(name);
  if (codec == nullptr) fail("there is no codec {:?}", name);
  return *codec;
}

void register_codec(Codec codec) {
  if (find_codec(codec.name) != nullptr) fail("there is a codec {:?} already", codec.name);
  codecs().push_back(std::move(codec));
}

at::Tensor level_table(const CompressedWeight& weight) {
  const Codec& codec = codec_of(weight);
  return codec.table == nullptr ? at::Tensor() : codec.table(weight);
}

at::Tensor by_column(const CompressedWeight& weight, const at::Tensor& by_group) {
  return by_group.to(at::kFloat)
      .index_select(1, at::arange(weight.columns()).div(weight.group_size, "floor"));
}

void check_part(std::string_view name, const at::Tensor& part, at::IntArrayRef shape,
                at::ArrayRef<at::ScalarType> types) {
  if (!part.defined()) fail("the {} are missing", name);
  if (!part.is_cpu()) fail("the {} are on {}, not on the CPU", name, part.device().str());
  if (std::ranges::find(types, part.scalar_type()) == types.end()) {
    fail("the {} have type {}, not {}", name, c10::toString(part.scalar_type()),
         c10::toString(types[0]));
  }
  if (part.sizes() != shape) {
    fail("the {} have shape {}, not {}", name, part.sizes().vec(), shape.vec());
  }
  if (!part.is_floating_point() || part.numel() == 0) return;
  const auto [low, high] = part.aminmax();  // A NaN carries over to both.
  if (!std::isfinite(high.item<double>() - low.item<double>()))
    fail("the {} hold NaN or infinity", name);
}

}  // namespace torchsmash
