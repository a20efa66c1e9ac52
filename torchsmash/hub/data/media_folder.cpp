#include <ATen/ATen.h>

#include <set>

#include "torchsmash/fail.h"
#include "torchsmash/hub/data/labels.h"
#include "torchsmash/hub/data/media_files.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/io/text.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, normalized(path.extension().string())) > 0;
}

bool is_sound(const fs::path& path) { return has_extension(path, {".wav"}); }

/// `open` holds the folders above, to which a link must not lead back.
void list_media(const fs::path& folder, const fs::path& prefix, std::set<fs::path> open,
                std::vector<fs::path>& files) {
  if (!open.insert(fs::canonical(folder)).second) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (is_hidden(name.string())) continue;
    if (entry.is_directory()) {
      list_media(entry.path(), prefix / name, open, files);
    } else if (is_sound(name) || has_extension(name, {".jpg", ".jpeg", ".png"})) {
      files.push_back(prefix / name);
    } else if (has_extension(name, {".avif", ".bmp", ".gif", ".heic", ".tif", ".tiff", ".webp",
                                    ".flac", ".mp3", ".ogg"})) {
      fail("'{}' is not JPEG, PNG or WAV, and would be left out; convert or remove it",
           entry.path().string());
    }
  }
}

Batch read_sample(const fs::path& path) {
  if (!is_sound(path)) return {{read_image(path)}};
  const Sound sound = read_sound(path);
  return {{sound.samples, at::scalar_tensor(sound.rate, at::kLong)}};
}

DataModule read_set(const fs::path& folder, const DataOptions& options) {
  std::vector<fs::path> files;
  list_media(folder, {}, {}, files);
  std::ranges::sort(files);
  if (files.empty())
    fail("'{}' has no JPEG, PNG or WAV file, nor the files of a known dataset", folder.string());
  if (std::ranges::any_of(files, is_sound) && !std::ranges::all_of(files, is_sound))
    fail("'{}' has both images and sound", folder.string());
  const Labels labels = find_labels(folder, files);
  const auto read = [root = fs::absolute(folder), files, classes = labels.classes](int64_t index) {
    Batch sample = read_sample(root / files[index]);
    if (!classes.empty()) sample.labels = at::scalar_tensor(classes[index], at::kLong);
    return sample;
  };
  nlohmann::json protocol = {{"data", folder.string()}};
  if (!labels.classes.empty()) protocol["labels"] = labels.origin;
  return from_raw_samples(std::ssize(files), read, options, protocol);
}

}  // namespace

DataModule read_media_folder(const fs::path& folder, const DataOptions& options) {
  const auto read_named = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (fs::is_directory(folder / name)) return read_set(folder / name, options);
    }
    return DataModule();
  };
  if (fs::exists(folder / "labels.csv")) return read_set(folder, options);
  const DataModule train = read_named({"train"});
  const DataModule validation = read_named({"val", "valid", "validation"});
  const DataModule test = read_named({"test"});
  if (!test.empty()) return DataModule::from_splits(train, validation, test);
  // As with ImageNet, the validation set then serves for testing.
  if (!validation.empty()) return DataModule::from_splits(train, {}, validation);
  return train.empty() ? read_set(folder, options) : train;
}

}  // namespace torchsmash::hub
