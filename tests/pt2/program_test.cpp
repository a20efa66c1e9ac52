// Calls of a `.pt2` program from C++. make_fixture.py has the modules.
#include <torch/csrc/autograd/autograd.h>

#include <future>

#include "tests/support/tensors.h"
#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/numbers.h"
#include "torchsmash/pt2/size_formula.h"
#include "torchsmash/torchsmash.h"

namespace torchsmash::testing {
namespace {

class Programs : public Seeded {
 protected:
  static Tensor layer(const Program& of, const std::string& name, const Tensor& input) {
    const auto tensors = of.tensors();
    return at::linear(input, dense(tensors.at(name + ".weight")), tensors.at(name + ".bias"));
  }

  /// The network on `input`, with its deep block on `earlier`.
  static Tensor expected(const Program& of, const Tensor& input, const Tensor& earlier) {
    const Tensor deep = layer(of, "deep", layer(of, "enter", earlier).tanh()).relu();
    return layer(of, "leave", layer(of, "enter", input) + deep);
  }

  static bool is_near(const c10::IValue& output, const Tensor& wanted) {
    return output.toTensor().allclose(wanted, 1e-4, 1e-5);
  }

  TemporaryFolder folder;
  Program program = load_program(FIXTURES "/programs.pt2");
  Tensor x = at::randn({5, 32});
};

TEST_F(Programs, RunOnManyThreads) {
  std::vector<std::future<bool>> results(4);
  for (auto& result : results) {
    result = std::async(std::launch::async, [&, own = at::randn({3, 32})] {
      bool is_right = true;
      for (int i = 0; i < 50; ++i)
        is_right = is_right && is_near(program.forward({own}), expected(program, own, own));
      return is_right;
    });
  }
  for (auto& result : results) EXPECT_TRUE(result.get());
}

TEST_F(Programs, GiveGradientsAlsoWhenPacked) {
  const at::AutoGradMode recording(true);
  const auto gradient = [&](const Tensor& of, const Tensor& y) {
    return torch::autograd::grad({y.square().sum()}, {of})[0];
  };
  const Tensor weight = program.tensors().at("enter.weight");
  EXPECT_TRUE(is_near(gradient(weight, program.forward({x}).toTensor()),
                      gradient(weight, expected(program, x, x))));
  smash(program, SmashConfig().add("rtn:activations=float"));
  x.set_requires_grad(true);
  EXPECT_TRUE(is_packed(weight));
  EXPECT_TRUE(
      is_near(gradient(x, program.forward({x}).toTensor()), gradient(x, expected(program, x, x))));
}

TEST_F(Programs, TakeNestedInputsByPositionOrName) {
  const Program nested = program.method("nested");
  EXPECT_THAT(nested.input_names(), ::testing::ElementsAre("x", "batch.pair.0", "batch.pair.1",
                                                           "count", "scale", "negates"));
  const Tensor a = at::randn({4});
  const Tensor b = at::randn({4});
  const Tensor two = at::scalar_tensor(2);
  c10::Dict<std::string, std::vector<Tensor>> batch;
  batch.insert("pair", std::vector{a, b});
  for (const c10::IValue& output :
       {nested.forward({a, batch, 7, two}),
        nested.forward({a}, {{"scale", two}, {"count", 7}, {"batch", batch}, {"negates", true}})}) {
    EXPECT_TRUE(is_near(output.toGenericDict().at("y"), -2 * (a + a - b)));
    EXPECT_EQ(output.toGenericDict().at("more").toList().get(0).toInt(), 11);
    EXPECT_TRUE(output.toGenericDict().at("more").toList().get(1).isNone());
  }
  EXPECT_THAT(error_of([&] { nested.forward({a, batch, 7, two, false}); }),
              HasSubstr("'negates' was fixed as True"));
  EXPECT_THAT(error_of([&] { nested.forward({a, batch, 7}); }), HasSubstr("'scale' is missing"));
  EXPECT_THAT(error_of([&] { nested.forward({a, a, 7, two}); }),
              HasSubstr("'batch' must be a dict with the keys pair"));
  EXPECT_THAT(error_of([&] { nested.forward({a}, {{"x", a}}); }),
              HasSubstr("both by position and by name"));
  EXPECT_THAT(error_of([&] { nested.forward({}, {{"scal", a}}); }), HasSubstr("scale"));
  EXPECT_THAT(error_of([&] { nested.forward({a.slice(0, 1), batch, 7, two}); }),
              HasSubstr("'batch.pair.0' has the shape [4]"));
}

TEST_F(Programs, MutateBuffersAndInputsInBothDialects) {
  for (const char* name : {"counter", "functional"}) {
    const Program counter = program.method(name);
    const Tensor step = at::ones({2, 2}).select(1, 0);
    counter.forward({step});
    EXPECT_TRUE(is_near(counter.forward({step}), at::full({2}, 3.0)));
    EXPECT_TRUE(is_near(step, at::full({2}, 4.0)));
    std::vector<std::future<void>> calls(4);
    for (auto& call : calls) {
      call = std::async(std::launch::async, [&] {
        for (int i = 0; i < 100; ++i) counter.forward({at::ones({2})});
      });
    }
    for (auto& call : calls) call.get();
    program.save(folder / "counted.pt2");
    EXPECT_TRUE(is_near(load_program(folder / "counted.pt2", name).tensors().at("total"),
                        at::full({2}, 403.0)));
  }
}

TEST_F(Programs, ReuseABlockFromStepToStep) {
  smash(program, SmashConfig().add("step_cache:include=deep,interval=2"))
      .save(folder / "cached.pt2");
  const Program cached = load_program(folder / "cached.pt2");
  const Tensor steps = at::randn({5, 2, 32});
  for (int64_t i = 0; i < 5; ++i)
    EXPECT_TRUE(is_near(cached.forward({steps[i]}), expected(cached, steps[i], steps[i - i % 2])));
  EXPECT_TRUE(is_near(cached.forward({x}), expected(cached, x, x)));
  cached.reset_step_cache();
  EXPECT_TRUE(is_near(cached.forward({-x}), expected(cached, -x, -x)));
  cached.set_step_cache_interval(1);
  cached.forward({x});
  EXPECT_TRUE(is_near(cached.forward({-x}), expected(cached, -x, -x)));
  EXPECT_THAT(error_of([&] { cached.method("nested").set_step_cache_interval(2); }),
              HasSubstr("no step cache"));
}

TEST_F(Programs, OfFormatVersionOneOpen) {
  const Program old = load_program(FIXTURES "/program-v1.pt2");
  EXPECT_EQ(old.extra_files().at("notes"), "kept");
  EXPECT_TRUE(old.attachments().contains("smash_config.json"));
  for (const char* name : {"enter.weight", "deep.weight", "leave.weight"})
    EXPECT_TRUE(is_packed(old.tensors().at(name)));
  const Tensor wanted = expected(program, x, x);
  EXPECT_LT(((old.forward({x}).toTensor() - wanted).norm() / wanted.norm()).item<double>(), 0.02);
  EXPECT_TRUE(is_near(old.forward({-x}), expected(old, -x, x)));  // It has a step cache.
}

TEST_F(Programs, SayWhichLoaderAFileNeeds) {
  EXPECT_THAT(error_of([] { load_program(FIXTURES "/portable-v1.pt"); }),
              HasSubstr("load_torchscript opens it"));
  EXPECT_THAT(error_of([] { load_torchscript(FIXTURES "/programs.pt2"); }),
              HasSubstr("load_program opens it"));
  EXPECT_THAT(error_of([] { load_program(FIXTURES "/programs.pt2", "nestd"); }),
              HasSubstr("nested"));
}

TEST(Executor, FreesAValueAfterItsLastUse) {
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::vector<WeakTensor> made;
  std::vector<int64_t> alive;
  Graph graph;
  graph.inputs = {graph.add_value("x")};
  for (ValueId i = 0; i < 4; ++i) {
    const auto step = [&](const Node&, c10::Stack& stack) {
      alive.push_back(std::ranges::count(made, false, &WeakTensor::expired));
      stack[0] = stack[0].toTensor() + 1;
      made.emplace_back(stack[0].toTensor().getIntrusivePtr());
    };
    graph.nodes.push_back(
        {.run = step, .operands = {{.value = i}}, .results = {{.value = graph.add_value("")}}});
  }
  graph.outputs = {{.value = 4}};
  plan_lifetimes(graph);
  EXPECT_EQ(run_graph(graph, {at::zeros({})})[0].toTensor().item<float>(), 4);
  EXPECT_THAT(alive, ::testing::ElementsAre(0, 1, 1, 1));
}

TEST(Executor, OverwritesOnlyWhatNothingElseSees) {
  Graph graph;
  graph.inputs = {graph.add_value("a"), graph.add_value("b")};
  graph.outputs = {{.value = graph.add_value("sum")}};
  Node& add = graph.nodes.emplace_back(
      dispatcher_node(c10::Dispatcher::singleton().findSchemaOrThrow("aten::add", "Tensor")));
  add.operands = {{.value = 0}, {.value = 1}, {.literal = 1}};
  add.results = graph.outputs;
  plan_lifetimes(graph);
  const auto overwrites = [&](Tensor a, const Tensor& b) {
    const Tensor expected = a + b;
    const void* const memory = a.const_data_ptr();
    c10::Stack inputs;
    torch::jit::push(inputs, std::move(a), b);
    const Tensor sum = run_graph(graph, std::move(inputs))[0].toTensor();
    EXPECT_TRUE(sum.dtype() == expected.dtype() && sum.equal(expected));
    return sum.const_data_ptr() == memory;
  };
  const Tensor row = at::ones({3});
  const Tensor held = at::zeros({2, 3});
  EXPECT_FALSE(overwrites(held.clone(), row.clone().requires_grad_()));

  const at::NoGradGuard no_grad;
  EXPECT_TRUE(overwrites(held.clone(), row));
  Tensor view = held.clone().view({1, 2, 3});
  EXPECT_TRUE(overwrites(std::move(view), row));
  EXPECT_FALSE(overwrites(held, row));
  EXPECT_FALSE(overwrites(held.view({1, 2, 3}), row));
  EXPECT_FALSE(overwrites(held.detach(), row));
  EXPECT_FALSE(overwrites(at::from_blob(held.data_ptr(), {2, 3}), row));
  EXPECT_FALSE(overwrites(row.clone(), held));
  EXPECT_FALSE(overwrites(held.clone(), row.to(at::kDouble)));
  EXPECT_FALSE(held.any().item<bool>());
}

TEST(SizeFormula, FollowsPython) {
  const c10::Stack inputs = {at::empty({7, 4}), -7};
  const auto holds = [&](const char* text) {
    return is_true(pt2::SizeFormula::of_guard(text, {"d.k.0", "rest_1"}).evaluate({}, inputs));
  };
  for (const char* text :
       {"L['rest'][1] // 2 == -4 and L['rest'][1] % 3 == 2", "-2 ** 2 == -4", "2 ** 3 ** 2 == 512",
        "7 - 2 - 1 == 4", "1 + 2 * 3 == 7", "not 1 > 2", "True or 1 // 0", "7 / 2 == 3.5",
        "(3 if L['d']['k'][0].size()[0] == 7 else 1 // 0) == 3", "round(2.5) == 2",
        "math.ceil(L['flat_args'][0].stride()[0] / 3) == torch.sym_max(2, min(1, 5, 3))"})
    EXPECT_TRUE(holds(text)) << text;
  EXPECT_FALSE(holds("L['d']['k'][0].size()[1] != 4"));
  for (const char* text : {"1 < 2 < 3", "open('x')", "L['other'] == 1", "1 +", "1 // 0", "2 ** 64"})
    EXPECT_THROW(holds(text), Error) << text;
  EXPECT_THROW(holds(std::string(100'000, '(').c_str()), Error);
}

}  // namespace
}  // namespace torchsmash::testing
