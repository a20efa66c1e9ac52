#include "torchsmash/io/model_file.h"

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using nlohmann::json;

std::string refusal_of(const std::string& bytes) {
  return error_of([&] { return SafetensorsReader(std::as_bytes(std::span(bytes))); });
}

std::string file_of(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\0');
}

TEST(Safetensors, NamesOtherKindsOfFile) {
  EXPECT_THAT(refusal_of(""), HasSubstr("empty"));
  EXPECT_THAT(refusal_of("PK\3\4 and so on, and on"), HasSubstr("zip archive"));
  EXPECT_THAT(refusal_of("GGUF and so on, and on"), HasSubstr("GGUF"));
  EXPECT_THAT(refusal_of("version https://git-lfs"), HasSubstr("Git LFS"));
  EXPECT_THAT(refusal_of("some plain words"), HasSubstr("not a safetensors file"));
}

TEST(Safetensors, RefusesWhatIsPastItsLimits) {
  const uint64_t length = 100'000'001;
  EXPECT_THAT(refusal_of(std::string(reinterpret_cast<const char*>(&length), 8) + "{}"),
              HasSubstr("the limit is 100000000"));
  std::string header = "{";
  for (int i = 0; i <= kMaxTensors; ++i) header += R"("a":{"data_offsets":0},)";
  EXPECT_THAT(refusal_of(file_of(header, 0)), HasSubstr("more than 1000000 tensors"));
  const auto with_shape = [](const std::vector<int64_t>& shape) {
    const json entry = {{"dtype", "U8"}, {"shape", shape}, {"data_offsets", {0, 0}}};
    return refusal_of(file_of(json{{"a", entry}}.dump(), 0));
  };
  EXPECT_THAT(with_shape(std::vector<int64_t>(65)), HasSubstr("more than 64"));
  EXPECT_THAT(with_shape({0, int64_t{1} << 62U, int64_t{1} << 62U}), HasSubstr("too large"));
}

TEST(Safetensors, MappedTensorsOutliveTheReaderAndLeaveTheFileAlone) {
  const TemporaryFolder folder;
  const Tensor values = at::randn({5, 7});
  Safetensors{.tensors = {{"a", values}}}.write(folder / "file");
  const Tensor mapped = SafetensorsReader(folder / "file").map("a");
  EXPECT_TRUE(mapped.equal(values));
  mapped.zero_();
  EXPECT_TRUE(SafetensorsReader(folder / "file").read("a").equal(values));
}

TEST(Safetensors, RefusesAHeaderThatDoesNotFitItsData) {
  const auto with = [](const std::string& entry, size_t bytes) {
    return refusal_of(file_of(
        R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},"b":)" + entry + "}", bytes));
  };
  EXPECT_THAT(with(R"({"dtype":"F32","shape":[2],"data_offsets":[4,8]})", 8),
              HasSubstr("needs 8 bytes"));
  EXPECT_THAT(with(R"({"dtype":"F32","shape":[1],"data_offsets":[0,4]})", 4),
              HasSubstr("overlaps"));
  EXPECT_THAT(with(R"({"dtype":"F32","shape":[1],"data_offsets":[4,8]})", 9),
              HasSubstr("1 bytes follow"));
  EXPECT_THAT(with(R"({"dtype":"F32","shape":[-1],"data_offsets":[4,8]})", 8), HasSubstr("shape"));
  EXPECT_THAT(with(R"({"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[4,4]})", 4),
              HasSubstr("too large"));
  EXPECT_THAT(with(R"({"dtype":"F7","shape":[1],"data_offsets":[4,8]})", 8), HasSubstr("\"F7\""));
  EXPECT_THAT(with("7", 4), HasSubstr("bad entry \"b\""));
  EXPECT_THAT(with("{", 4), HasSubstr("not valid JSON"));
  EXPECT_THAT(with(std::string(100000, '['), 4), HasSubstr("nested"));
}

TEST(ModelFile, RefusesWhatItDoesNotKnowAndWhatIsDamaged) {
  const auto after = [](const std::function<void(json&, Safetensors&)>& change) {
    Safetensors file =
        to_safetensors({.weights = {{"w", quantize_to_nearest(at::ones({4, 40}), {0, 1}, {})}}});
    json manifest = json::parse(file.metadata["torchsmash"]);
    change(manifest, file);
    file.metadata["torchsmash"] = manifest.dump();
    const TemporaryFolder folder;
    file.write(folder / "file");
    return error_of([&] { inspect(folder / "file"); });
  };
  const auto with = [&](const char* pointer, const json& value) {
    return after(
        [&](json& manifest, Safetensors&) { manifest[json::json_pointer(pointer)] = value; });
  };
  EXPECT_THAT(with("/version", 2), HasSubstr("format version 2"));
  EXPECT_THAT(with("/transforms", 1), HasSubstr("field \"transforms\""));
  EXPECT_THAT(with("/weights/w/tiles", 4), HasSubstr("field \"tiles\""));
  EXPECT_THAT(with("/weights/w/pattern", {2, 4}), HasSubstr("positions are missing"));
  EXPECT_THAT(with("/weights/w/parts/-", "rotation"), HasSubstr("part \"rotation\""));
  EXPECT_THAT(with("/weights/w/parts/-", "offsets"), HasSubstr("lacks its offsets"));
  EXPECT_THAT(with("/weights/w/bits", 5), HasSubstr("values have shape [4, 20], not [4, 25]"));
  EXPECT_THAT(with("/weights/w/bits", "4"), HasSubstr("damaged manifest"));
  EXPECT_THAT(with("/weights/w/group_size", 0), HasSubstr("group size"));
  EXPECT_THAT(with("/weights/w/axes", {0, 0}), HasSubstr("permutation"));
  EXPECT_THAT(with("/weights/w/shape", {4, INT64_MAX}), HasSubstr("not a possible shape"));
  EXPECT_THAT(with("/aliases/v", "u"), HasSubstr("alias"));
  EXPECT_THAT(after([](json&, Safetensors& file) { file.tensors["w.scales"].fill_(NAN); }),
              HasSubstr("scales hold NaN"));
}

}  // namespace
}  // namespace torchsmash::testing
