#include "torchsmash/hub/data/media_files.h"

#include <ATen/ATen.h>
#include <png.h>
#include <turbojpeg.h>
#include <sndfile.hh>

#include <cstring>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash::hub {
namespace {

at::Tensor blank_image(int64_t height, int64_t width, int64_t channels) {
  if (height < 1 || width < 1 || height > kMaxPixels / width)
    fail("it has {} x {} pixels, and the limit is {} in all", height, width, kMaxPixels);
  return at::empty({height, width, channels}, at::kByte);
}

at::Tensor decode_jpeg(const std::string& bytes) {
  const std::unique_ptr<void, int (*)(tjhandle)> decoder(tjInitDecompress(), tjDestroy);
  if (decoder == nullptr) fail_system("libjpeg-turbo could not be started");
  const auto check = [&](int code) {
    if (code == 0) return;
    // Other warnings mean that pixels are missing, and were made up.
    const std::string_view message = tjGetErrorStr2(decoder.get());
    const bool is_harmless = message.find("extraneous bytes") != std::string_view::npos ||
                             message.find("JFIF") != std::string_view::npos ||
                             message.find("Invalid SOS parameters") != std::string_view::npos;
    if (tjGetErrorCode(decoder.get()) != TJERR_WARNING || !is_harmless) fail("{}", message);
  };
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int space = 0;
  check(tjDecompressHeader3(decoder.get(), data, bytes.size(), &width, &height, &subsampling,
                            &space));
  const bool has_inks = space == TJCS_CMYK || space == TJCS_YCCK;
  at::Tensor pixels = blank_image(height, width, has_inks ? 4 : 3);
  check(tjDecompress2(decoder.get(), data, bytes.size(), pixels.data_ptr<uint8_t>(), width, 0,
                      height, has_inks ? TJPF_CMYK : TJPF_RGB, 0));
  if (!has_inks) return pixels;
  // The CMYK channels are stored inverted.
  return (pixels.slice(2, 0, 3).to(at::kFloat) * pixels.slice(2, 3) / 255).round().to(at::kByte);
}

class PngDecoder {
 public:
  explicit PngDecoder(std::string_view bytes) : rest_(bytes) {
    if (info_ == nullptr) fail_system("libpng could not be started");
    png_set_read_fn(png_, this, on_read);
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  at::Tensor decode() {
    int passes = 0;
    guarded([&] {
      png_read_info(png_, info_);
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
      png_set_gray_to_rgb(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    at::Tensor pixels =
        blank_image(png_get_image_height(png_, info_), png_get_image_width(png_, info_), 3);
    guarded(
        [&, data = pixels.data_ptr<uint8_t>(), rows = pixels.size(0), stride = pixels.stride(0)] {
          for (int64_t i = 0; i < passes * rows; ++i)
            png_read_row(png_, data + i % rows * stride, nullptr);
        });
    return pixels;
  }

 private:
  /// libpng reports errors by a long jump, so `work` may hold nothing that has a destructor.
  template <typename F>
  void guarded(const F& work) {
    if (setjmp(png_jmpbuf(png_)) != 0) fail("{}", error_);
    work();
  }

  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }

  static void on_warning(png_structp /*png*/, png_const_charp /*message*/) {}

  static void on_read(png_structp png, png_bytep out, size_t count) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it is truncated");
    std::memcpy(out, rest.data(), count);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::string error_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

at::Tensor read_image(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  try {
    const bool is_png = bytes.starts_with("\x89PNG");
    if (!is_png && !bytes.starts_with("\xFF\xD8")) fail("it is neither JPEG nor PNG");
    return (is_png ? PngDecoder(bytes).decode() : decode_jpeg(bytes)).permute({2, 0, 1});
  } catch (const Error& error) {
    throw Error(error.kind(),
                fmt::format("cannot read the image '{}': {}", path.string(), error.what()));
  }
}

std::vector<at::Tensor> read_sound(const std::filesystem::path& path) {
  constexpr int64_t kMaxSamples = int64_t{1} << 30U;
  SndfileHandle file(path.string());
  if (file.error() != 0) fail("cannot read the sound '{}': {}", path.string(), file.strError());
  if (file.frames() < 1 || file.frames() > kMaxSamples / file.channels())
    fail("the sound '{}' has {} samples; 1 to {} are allowed", path.string(), file.frames(),
         kMaxSamples / file.channels());
  const at::Tensor frames = at::empty({file.frames(), file.channels()}, at::kFloat);
  if (file.readf(frames.data_ptr<float>(), file.frames()) != file.frames() ||
      !frames.isfinite().all().item<bool>())
    fail("the sound '{}' is damaged", path.string());
  return {frames.mean(1), at::scalar_tensor(file.samplerate(), at::kLong)};
}

}  // namespace torchsmash::hub
