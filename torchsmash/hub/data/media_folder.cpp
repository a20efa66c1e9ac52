#include <ATen/ATen.h>

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/labels.h"
#include "torchsmash/hub/data/media_files.h"
#include "torchsmash/hub/data/sources.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, normalized(path.extension().string())) > 0;
}

bool is_sound(const fs::path& path) { return has_extension(path, {".wav", ".flac"}); }

/// `open` holds the ancestor folders, so that a cycle of symbolic links is not followed.
void list_media(const fs::path& folder, const fs::path& prefix, std::set<fs::path> open,
                std::vector<fs::path>& files) {
  if (!open.insert(fs::canonical(folder)).second) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (is_hidden(name.string())) continue;
    if (entry.is_directory()) {
      list_media(entry.path(), prefix / name, open, files);
    } else if (is_sound(name) || has_extension(name, {".jpg", ".jpeg", ".jpe", ".jfif", ".jif",
                                                      ".pjpeg", ".pjp", ".png"})) {
      files.push_back(prefix / name);
    } else if (has_extension(name, {".avif", ".bmp", ".gif", ".heic", ".tif", ".tiff", ".webp",
                                    ".mp3", ".ogg"})) {
      fail("'{}' is not JPEG, PNG, WAV or FLAC, and would be left out; convert or remove it",
           entry.path().string());
    }
  }
}

struct FileSet {
  fs::path folder;
  std::vector<fs::path> files;  ///< The paths are relative to `folder`.
  Labels labels;
};

enum Split : size_t { kTrain, kValidation, kTest, kSplits };

Split split_of(const fs::path& file) {
  const std::string top = file.has_parent_path() ? normalized(file.begin()->string()) : "";
  if (top == "val" || top == "valid" || top == "validation") return kValidation;
  return top == "train" ? kTrain : top == "test" ? kTest : kSplits;
}

/// Returns the three splits, some of which may be empty. A folder without splits is the test set.
std::array<FileSet, kSplits> find_sets(const fs::path& folder) {
  std::vector<fs::path> files;
  list_media(folder, {}, {}, files);
  std::ranges::sort(files);
  if (files.empty())
    fail("'{}' has no JPEG, PNG or WAV file, nor the files of a known dataset", folder.string());
  if (std::ranges::any_of(files, is_sound) && !std::ranges::all_of(files, is_sound))
    fail("'{}' has both images and sound", folder.string());
  const std::optional<Labels> listed = read_label_file(folder, files);
  std::array<FileSet, kSplits> sets;
  if (std::ranges::all_of(files, [](const fs::path& file) { return split_of(file) == kSplits; })) {
    sets[kTest] = {folder, files, listed ? *listed : labels_from_folders(folder, files)};
    return sets;
  }
  for (size_t i = 0; i < files.size(); ++i) {
    const fs::path top = *files[i].begin();
    const Split split = split_of(files[i]);
    if (split == kSplits ||
        (!sets.at(split).files.empty() && sets.at(split).folder != folder / top))
      fail("'{}' is in none of the sets train, val and test, as other files are",
           (folder / files[i]).string());
    FileSet& set = sets.at(split);
    set.folder = folder / top;
    set.files.push_back(files[i].lexically_relative(top));
    if (listed) set.labels.texts.push_back(listed->texts[i]);
  }
  for (FileSet& set : sets) {
    if (listed) {
      set.labels = {set.labels.texts, listed->classes, listed->origin};
    } else if (!set.files.empty()) {
      const std::optional<Labels> own = read_label_file(set.folder, set.files);
      set.labels = own ? *own : labels_from_folders(set.folder, set.files);
    }
  }
  return sets;
}

DataModule data_of(const FileSet& set, const ClassNumbers& numbers, const DataOptions& options) {
  if (set.files.empty()) return {};
  const std::string origin = numbers.describe(set.labels);
  const auto read = [=, root = fs::absolute(set.folder)](int64_t index) {
    const fs::path path = root / set.files[index];
    Batch sample = is_sound(path) ? Batch{read_sound(path)} : Batch{{read_image(path)}};
    if (!origin.empty())
      sample.labels = at::scalar_tensor(numbers[set.labels.texts[index]], at::kLong);
    return sample;
  };
  nlohmann::json protocol = {{"data", set.folder.string()}};
  if (!origin.empty()) protocol["labels"] = origin;
  if (!origin.empty() && numbers.named_classes() > 0)
    protocol[kNamedClassesKey] = numbers.named_classes();
  return from_raw_samples(std::ssize(set.files), read, options, protocol);
}

}  // namespace

std::vector<SoundFile> list_sounds(const fs::path& folder, bool for_calibration) {
  if (std::error_code absent; !fs::is_directory(folder, absent))
    fail("'{}' is no folder; a speech model takes one with WAV or FLAC files", folder.string());
  std::vector<fs::path> files;
  list_media(folder, {}, {}, files);
  std::erase_if(files, std::not_fn(is_sound));
  std::ranges::sort(files);
  const std::optional<Labels> labels = read_label_file(folder, files);
  for (const Split split : for_calibration ? std::array{kValidation, kTrain, kTest, kSplits}
                                           : std::array{kTest, kValidation, kTrain, kSplits}) {
    std::vector<SoundFile> sounds;
    for (size_t i = 0; i < files.size(); ++i) {
      if (split_of(files[i]) != split) continue;
      if (split != kSplits && !labels)
        return list_sounds(folder / *files[i].begin(), for_calibration);
      sounds.push_back(
          {folder / files[i], labels ? std::optional(labels->texts[i]) : std::nullopt});
    }
    if (!sounds.empty()) return sounds;
  }
  fail("'{}' has no WAV or FLAC file", folder.string());
}

DataModule read_media_folder(const fs::path& folder, const DataOptions& options) {
  const std::array<FileSet, kSplits> sets = find_sets(folder);
  const ClassNumbers numbers({sets[kTrain].labels, sets[kValidation].labels, sets[kTest].labels});
  const auto read = [&](Split split) { return data_of(sets.at(split), numbers, options); };
  if (sets[kTest].folder == folder) return read(kTest);
  if (!sets[kTest].files.empty())
    return DataModule::from_splits(read(kTrain), read(kValidation), read(kTest));
  // As with ImageNet, the validation set then serves for testing.
  return sets[kValidation].files.empty()
             ? read(kTrain)
             : DataModule::from_splits(read(kTrain), {}, read(kValidation));
}

}  // namespace torchsmash::hub
