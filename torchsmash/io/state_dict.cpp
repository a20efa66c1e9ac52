#include "torchsmash/io/state_dict.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

constexpr size_t kMaxSteps = size_t{1} << 25U;  // A tensor takes about 30.
constexpr size_t kLongestName = 1024;

constexpr std::pair<std::string_view, c10::ScalarType> kStorages[] = {
    {"torch.DoubleStorage", c10::kDouble},
    {"torch.FloatStorage", c10::kFloat},
    {"torch.HalfStorage", c10::kHalf},
    {"torch.BFloat16Storage", c10::kBFloat16},
    {"torch.LongStorage", c10::kLong},
    {"torch.IntStorage", c10::kInt},
    {"torch.ShortStorage", c10::kShort},
    {"torch.CharStorage", c10::kChar},
    {"torch.ByteStorage", c10::kByte},
    {"torch.BoolStorage", c10::kBool},
    {"torch.ComplexFloatStorage", c10::kComplexFloat},
};

/// A Python object. A dict's items are its keys and values in turn.
struct Object {
  enum class Kind { kOther, kInteger, kText, kGlobal, kSequence, kDict, kTensor };

  Kind kind = Kind::kOther;
  int64_t integer = 0;
  std::string_view text;
  std::vector<Object*> items;
  const PickledTensor* tensor = nullptr;
};

using Kind = Object::Kind;

void check_count(size_t tensors, const std::string& file) {
  if (tensors > kMaxTensors) fail("{} has more than {} tensors", file, kMaxTensors);
}

/// The opcodes that `torch.save` uses, as Python's `pickletools` documents them.
class Unpickler {
 public:
  Unpickler(std::string_view pickle, const std::string& file) : rest_(pickle), file_(file) {}

  const Object& run() {
    for (size_t step = 0; step < kMaxSteps; ++step) {
      const char opcode = take(1)[0];
      if (opcode == '.') return top();
      execute(opcode);
    }
    fail("{} has a pickle of more than {} steps", file_, kMaxSteps);
  }

 private:
  void require(bool condition) const {
    if (!condition) fail("{} has a pickle that is damaged, or is no plain state dict", file_);
  }

  std::string_view take(size_t count) {
    require(count <= rest_.size());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

  uint64_t take_number(size_t bytes) {
    uint64_t number = 0;
    require(bytes <= sizeof(number));
    std::memcpy(&number, take(bytes).data(), bytes);
    return number;
  }

  void push(Object object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }
  void push_integer(uint64_t number) {
    push({.kind = Kind::kInteger, .integer = static_cast<int64_t>(number)});
  }
  void push_text(size_t length_bytes) {
    push({.kind = Kind::kText, .text = take(take_number(length_bytes))});
  }

  Object& top() {
    require(!stack_.empty());
    return *stack_.back();
  }

  std::vector<Object*> pop(size_t count) {
    require(count <= stack_.size());
    std::vector<Object*> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<Object*> pop_to_mark() {
    require(!marks_.empty());
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void add_to_top(const std::vector<Object*>& items) {
    std::ranges::copy(items, std::back_inserter(top().items));
  }

  void push_global(std::string_view module, std::string_view name) {
    const std::string& global = globals_.emplace_back(fmt::format("{}.{}", module, name));
    const bool is_known =
        global == "collections.OrderedDict" || global == "torch._utils._rebuild_tensor_v2" ||
        global == "torch._utils._rebuild_parameter" ||
        std::ranges::count(kStorages, global, [](const auto& s) { return s.first; }) > 0;
    if (!is_known) {
      fail(
          "{} holds pickled Python objects ({:?}), as a whole model does, which only Python can "
          "load; there, "
          "export it with torch.export, or save its state_dict",
          file_, global);
    }
    push({.kind = Kind::kGlobal, .text = global});
  }

  int64_t size_of(const Object* object) const {
    require(object->kind == Kind::kInteger && object->integer >= 0);
    return object->integer;
  }

  /// From a storage, an offset, a shape and strides. A storage is ("storage", type, key, device,
  /// size).
  PickledTensor tensor_of(const std::vector<Object*>& arguments) const {
    require(arguments.size() >= 4 && arguments[0]->items.size() == 5);
    const std::vector<Object*>& storage = arguments[0]->items;
    const auto* type =
        std::ranges::find(kStorages, storage[1]->text, [](const auto& s) { return s.first; });
    require(type != std::end(kStorages));
    const size_t axes = arguments[2]->items.size();
    if (axes > kMaxAxes) fail("{} has a tensor with more than {} axes", file_, kMaxAxes);
    require(arguments[3]->items.size() == axes && storage[2]->text.size() <= kLongestName);
    PickledTensor tensor{std::string(storage[2]->text), type->second, size_of(arguments[1])};
    uint64_t elements = 1;
    for (const Object* size : arguments[2]->items) {
      require(!c10::mul_overflows(elements, std::max<uint64_t>(size_of(size), 1), &elements) &&
              elements >> 48U == 0);
      tensor.shape.push_back(size->integer);
    }
    for (const Object* stride : arguments[3]->items) tensor.strides.push_back(size_of(stride));
    return tensor;
  }

  void call() {
    const std::vector<Object*> both = pop(2);
    const std::vector<Object*>& arguments = both[1]->items;
    if (both[0]->text == "collections.OrderedDict") return push({.kind = Kind::kDict});
    require(!arguments.empty());
    if (both[0]->text == "torch._utils._rebuild_parameter") return stack_.push_back(arguments[0]);
    check_count(tensors_.size() + 1, file_);
    push({.kind = Kind::kTensor, .tensor = &tensors_.emplace_back(tensor_of(arguments))});
  }

  void execute(char opcode) {
    switch (opcode) {
      case 'K':
        return push_integer(take_number(1));
      case 'M':
        return push_integer(take_number(2));
      case 'J':
        return push_integer(static_cast<int32_t>(take_number(4)));
      case '\x8A':
        return push_integer(take_number(take_number(1)));
      case 'X':
        return push_text(4);
      case '\x8C':
        return push_text(1);
      case 'G':
        return push({.text = take(8)});
      case 'N':
      case '\x88':
      case '\x89':
        return push({});
      case '}':
        return push({.kind = Kind::kDict});
      case ')':
      case ']':
        return push({.kind = Kind::kSequence});
      case 't':
        return push({.kind = Kind::kSequence, .items = pop_to_mark()});
      case '\x85':
      case '\x86':
      case '\x87':
        return push({.kind = Kind::kSequence, .items = pop(opcode - '\x84')});
      case 'a':
        return add_to_top(pop(1));
      case 's':
        return add_to_top(pop(2));
      case 'e':
      case 'u':
        return add_to_top(pop_to_mark());
      case 'R':
        return call();
      case 'c': {
        const std::string_view module = take_line();
        return push_global(module, take_line());
      }
      case '\x93': {
        const std::vector<Object*> names = pop(2);
        return push_global(names[0]->text, names[1]->text);
      }
      default:
        return steer(opcode);
    }
  }

  void steer(char opcode) {
    if (opcode == '\x80' || opcode == '\x95') {
      take(opcode == '\x80' ? 1 : 8);  // The protocol, or a frame's length.
    } else if (opcode == 'b') {
      pop(1);  // The dict's `_metadata`.
    } else if (opcode == '(') {
      marks_.push_back(stack_.size());
    } else if (opcode == 'q' || opcode == 'r' || opcode == '\x94') {
      const uint64_t key = opcode == '\x94' ? memo_.size() : take_number(opcode == 'q' ? 1 : 4);
      memo_[key] = &top();
    } else if (opcode == 'h' || opcode == 'j') {
      const auto found = memo_.find(take_number(opcode == 'h' ? 1 : 4));
      require(found != memo_.end());
      stack_.push_back(found->second);
    } else {
      require(opcode == 'Q');  // A storage stays the tuple that names it.
    }
  }

  std::string_view rest_;
  const std::string& file_;
  std::deque<Object> objects_;
  std::deque<PickledTensor> tensors_;
  std::deque<std::string> globals_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Object*> memo_;
};

}  // namespace

std::vector<std::pair<std::string, PickledTensor>> parse_state_dict(std::string_view pickle,
                                                                    const std::string& file) {
  Unpickler unpickler(pickle, file);
  const Object& dict = unpickler.run();
  if (dict.kind != Kind::kDict)
    fail("{} is from torch.save, but holds no dict; save a state_dict", file);
  check_count(dict.items.size() / 2, file);
  std::vector<std::pair<std::string, PickledTensor>> tensors;
  std::set<std::string_view> names;
  for (size_t i = 0; i + 1 < dict.items.size(); i += 2) {
    const Object& key = *dict.items[i];
    if (key.kind != Kind::kText || dict.items[i + 1]->kind != Kind::kTensor) {
      fail(
          "{} is no plain state dict, since {:?} is not a tensor; save the model's state_dict "
          "alone",
          file, key.text);
    }
    if (key.text.size() > kLongestName)
      fail("{} has a name of more than {} bytes", file, kLongestName);
    if (!names.insert(key.text).second) fail("{} holds {:?} twice", file, key.text);
    tensors.emplace_back(key.text, *dict.items[i + 1]->tensor);
  }
  return tensors;
}

}  // namespace torchsmash
