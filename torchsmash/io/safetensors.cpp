#include "torchsmash/io/safetensors.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little,
              "tensors are stored as they lie in memory");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

constexpr std::pair<std::string_view, at::ScalarType> kTypes[] = {
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
    {"C64", at::kComplexFloat},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F4", at::kFloat4_e2m1fn_x2},
};

using NamedTensor = std::pair<std::string, at::Tensor>;

/// Puts the widest dtypes first, which aligns every tensor without gaps. The format forbids gaps.
std::vector<NamedTensor> in_file_order(const Safetensors& file) {
  std::vector<NamedTensor> ordered(file.tensors.begin(), file.tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const NamedTensor& named) { return named.second.element_size(); });
  return ordered;
}

std::string header_of(const Safetensors& file) {
  if (std::ssize(file.tensors) > kMaxTensors)
    fail("there are {} tensors; a file can hold {}", file.tensors.size(), kMaxTensors);
  json header = {{kMetadataKey, file.metadata}};
  size_t offset = 0;
  for (const auto& [name, tensor] : in_file_order(file)) {
    if (tensor.layout() != at::kStrided) fail("'{}' is sparse, and cannot be saved", name);
    std::vector<int64_t> shape = tensor.sizes().vec();
    if (tensor.scalar_type() == at::kFloat4_e2m1fn_x2 && !shape.empty()) shape.back() *= 2;
    header[name] = {{"dtype", safetensors_name(tensor.scalar_type())},
                    {"shape", shape},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    fail("a tensor's name or an attachment is not UTF-8 text");
  }
  text.append((8 - text.size() % 8) % 8, ' ');
  if (text.size() > kLongestHeader) {
    fail("names and attachments take {} bytes; a file can hold {}", text.size(), kLongestHeader);
  }
  return text;
}

void serialize(const Safetensors& file, const std::string& header,
               const Safetensors::Produce& produce,
               const std::function<void(std::span<const std::byte>)>& write) {
  const uint64_t length = header.size();
  write(std::as_bytes(std::span(&length, 1)));
  write(std::as_bytes(std::span(header)));
  for (const NamedTensor& named : in_file_order(file)) {
    const at::Tensor& tensor = named.second;
    size_t written = 0;
    const Emit emit = [&](const at::Tensor& part) {
      const at::Tensor flat = part.cpu().to(tensor.scalar_type()).resolve_conj().contiguous();
      write({static_cast<const std::byte*>(flat.const_data_ptr()), flat.nbytes()});
      written += flat.nbytes();
    };
    if (produce && tensor.is_meta()) {
      produce(named.first, emit);
    } else {
      emit(tensor);
    }
    TORCH_INTERNAL_ASSERT(written == tensor.nbytes(), named.first);
  }
}

/// Counts in the text, as the parsed header takes ten times the memory.
bool lists_too_many_tensors(std::string_view header) {
  constexpr std::string_view kKey = R"("data_offsets")";
  int64_t count = 0;
  for (size_t at = header.find(kKey); at != header.npos; at = header.find(kKey, at + 1)) ++count;
  return count > kMaxTensors;
}

/// What a file that is not safetensors is, judging by its first bytes.
std::string_view describe_foreign(std::string_view start) {
  if (start.starts_with("PK\3\4")) {
    return "a zip archive, as torch.save and TorchScript write, and not a safetensors file";
  }
  if (start.starts_with("GGUF")) return "a GGUF file; use the checkpoint that it was made from";
  if (start.starts_with("\x80\2"))
    return "a Python pickle, as torch.save wrote before PyTorch 1.6; load it in Python, and save "
           "it again";
  if (start.starts_with("version http")) return "a Git LFS pointer; run `git lfs pull`";
  return "not a safetensors file";
}

SafetensorsReader::Entry parse_entry(const json& entry) {
  const auto name = entry.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, name, [](const auto& t) { return t.first; });
  if (type == std::end(kTypes)) fail("its type {:?} is not supported", name);
  const auto sizes = [&](const char* key) {
    const json& list = entry.at(key);
    const auto is_size = [](const json& n) {
      return n.is_number_unsigned() && n.get<int64_t>() >= 0;
    };
    if (!list.is_array() || !std::ranges::all_of(list, is_size))
      fail("its {} is no list of sizes", key);
    if (std::ssize(list) > kMaxAxes) fail("its {} has more than {} items", key, kMaxAxes);
    return list.get<std::vector<int64_t>>();
  };
  std::vector<int64_t> shape = sizes("shape");
  if (type->second == at::kFloat4_e2m1fn_x2) {
    // The file counts values, and LibTorch pairs of them.
    if (shape.empty() || shape.back() % 2 != 0)
      fail("its last axis does not hold whole bytes of F4");
    shape.back() /= 2;
  }
  const std::vector<int64_t> span = sizes("data_offsets");
  uint64_t bytes = c10::elementSize(type->second);
  for (const uint64_t size : shape) {  // An empty tensor has strides too, which must not overflow.
    if (c10::mul_overflows(bytes, std::max<uint64_t>(size, 1), &bytes) || bytes > INT64_MAX)
      fail("its shape {} is too large", shape);
  }
  if (std::ranges::count(shape, 0) > 0) bytes = 0;
  if (span.size() != 2 || span[1] < span[0] || std::cmp_not_equal(span[1] - span[0], bytes)) {
    fail("its shape {} needs {} bytes, but its offsets are {}", shape, bytes, span);
  }
  return {type->second, shape, span[0], span[1]};
}

}  // namespace

std::string_view safetensors_name(at::ScalarType type) {
  const auto* found = std::ranges::find(kTypes, type, [](const auto& t) { return t.second; });
  if (found == std::end(kTypes)) fail("safetensors cannot hold {} tensors", c10::toString(type));
  return found->first;
}

at::Tensor placeholder(at::IntArrayRef shape, at::ScalarType type) {
  return at::empty(shape, at::device(at::kMeta).dtype(type));
}

int64_t Safetensors::file_bytes() const {
  size_t bytes = kLengthBytes + header_of(*this).size();
  for (const auto& [name, tensor] : tensors) bytes += tensor.nbytes();
  return static_cast<int64_t>(bytes);
}

void Safetensors::write(const std::filesystem::path& path, const Produce& produce) const {
  const std::string header = header_of(*this);
  OutputFile out(path);
  serialize(*this, header, produce, [&](std::span<const std::byte> bytes) { out.write(bytes); });
  out.commit();
}

std::string Safetensors::to_bytes() const {
  std::string all;
  serialize(*this, header_of(*this), {}, [&](std::span<const std::byte> bytes) {
    all.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });
  return all;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path)
    : name_(fmt::format("'{}'", path.string())), file_(std::make_unique<InputFile>(path)) {
  parse_header();
}

SafetensorsReader::SafetensorsReader(std::span<const std::byte> bytes)
    : name_("the file in memory"), memory_(bytes) {
  parse_header();
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path, Foreign tensors)
    : name_(fmt::format("'{}'", path.string())),
      file_(std::make_unique<InputFile>(path)),
      foreign_(std::move(tensors)),
      entries_(std::move(foreign_.entries)) {}

void SafetensorsReader::read_bytes(int64_t offset, void* out, int64_t count) const {
  if (file_ != nullptr) {
    file_->read(offset, {static_cast<std::byte*>(out), static_cast<size_t>(count)});
  } else if (count > 0) {
    std::memcpy(out, memory_.data() + offset, count);
  }
}

std::string SafetensorsReader::read_header() {
  if (size() == 0) fail("{} is empty", name_);
  if (size() <= kLengthBytes) fail("{} is truncated: it has only {} bytes", name_, size());
  std::string start(std::min<int64_t>(size(), 16), '\0');
  read_bytes(0, start.data(), std::ssize(start));
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > UINT32_MAX || start[kLengthBytes] != '{')
    fail("{} is {}", name_, describe_foreign(start));
  if (length > kLongestHeader)
    fail("{} has a header of {} bytes; the limit is {}", name_, length, kLongestHeader);
  data_start_ = kLengthBytes + static_cast<int64_t>(length);
  if (data_start_ > size()) {
    fail("{} is truncated: its header needs {} bytes, but it has {}", name_, data_start_, size());
  }
  std::string header(length, '\0');
  read_bytes(kLengthBytes, header.data(), std::ssize(header));
  if (lists_too_many_tensors(header)) fail("{} has more than {} tensors", name_, kMaxTensors);
  return header;
}

void SafetensorsReader::parse_header() {
  const json header = parse_json(read_header(), "the header of " + name_);
  for (const auto& [key, value] : header.items()) {
    try {
      if (key != kMetadataKey) {
        entries_.emplace(key, parse_entry(value));
      } else if (!value.is_null()) {
        value.get_to(metadata_);
      }
    } catch (const std::exception& error) {
      fail("{} has a bad entry {:?}: {}", name_, key, first_line(error));
    }
  }
  check_coverage();
}

/// Tensors must follow each other exactly, so a header cannot claim more memory than the file has.
void SafetensorsReader::check_coverage() const {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> spans;
  spans.reserve(entries_.size());
  for (const auto& [tensor, entry] : entries_) spans.emplace_back(entry.begin, entry.end, tensor);
  std::ranges::sort(spans);
  int64_t covered = 0;
  for (const auto& [begin, end, tensor] : spans) {
    if (begin != covered)
      fail("{} is damaged: {:?} overlaps a tensor or follows a gap", name_, tensor);
    covered = end;
  }
  const int64_t present = size() - data_start_;
  if (covered > present) {
    fail("{} is truncated: its tensors need {} bytes, but it holds {}", name_, covered, present);
  }
  if (covered < present)
    fail("{} is damaged: {} bytes follow its tensors", name_, present - covered);
}

at::Tensor SafetensorsReader::read(const std::string& tensor) const {
  const std::vector<int64_t>& shape = entries_.at(tensor).shape;
  return read(tensor, 0, c10::multiply_integers(shape)).resize_(shape);
}

at::Tensor SafetensorsReader::read(const std::string& tensor, int64_t first, int64_t count) const {
  if (foreign_.fetch) {
    if (!fetched_.second.defined() || fetched_.first != tensor) {
      fetched_ = {};
      fetched_ = {tensor, foreign_.fetch(tensor).reshape(-1)};
    }
    return fetched_.second.narrow(0, first, count).clone();
  }
  const Entry& entry = entries_.at(tensor);
  at::Tensor values = at::empty({count}, entry.type);
  read_bytes(data_start_ + entry.begin + first * values.element_size(), values.data_ptr(),
             count * values.element_size());
  return values;
}

at::Tensor SafetensorsReader::map(const std::string& tensor) const {
  const Entry& entry = entries_.at(tensor);
  const int64_t offset = data_start_ + entry.begin;
  if (file_ == nullptr || foreign_.fetch || offset % c10::elementSize(entry.type) != 0)
    return read(tensor);
  if (mapping_ == nullptr) mapping_ = file_->map();
  return at::from_blob(
      mapping_.get() + offset, entry.shape, [owner = mapping_](void*) {}, entry.type);
}

void SafetensorsReader::stream(const std::string& tensor, const Emit& emit) const {
  const int64_t count = c10::multiply_integers(entries_.at(tensor).shape);
  for (int64_t first = 0; first < count; first += kStreamedElements) {
    emit(read(tensor, first, std::min(kStreamedElements, count - first)));
  }
}

}  // namespace torchsmash
