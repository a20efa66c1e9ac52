// If one of these fails on a new LibTorch, virtual weights cannot be trusted on it.
#include "torchsmash/weights/dispatch/tensor_internals.h"

#include "tests/support/tensors.h"

namespace torchsmash::testing {
namespace {

using Internals = Seeded;

TEST_F(Internals, OurKeyComesBeforeAutograd) {
  const Tensor weight = at::ones({2, 2}).requires_grad_();
  mask(weight, at::eye(2));
  EXPECT_EQ(weight.key_set().highestPriorityTypeId(), kVirtualKey);
  EXPECT_TRUE(weight.requires_grad() && weight.is_leaf());
}

TEST_F(Internals, DataAndSetDataCarryThePayload) {
  const Tensor weight = at::ones({2, 2});
  mask(weight, at::eye(2));
  EXPECT_EQ(payload_of(weight.data()), payload_of(weight));
  const Tensor other = at::zeros({2, 2});
  other.set_data(weight);
  EXPECT_EQ(payload_of(other), payload_of(weight));
  other.set_data(at::zeros({3, 2}));
  EXPECT_FALSE(other.key_set().has(kVirtualKey));
}

TEST_F(Internals, StoredValuesAreOrdinaryAndShareStorageAndGradients) {
  const Tensor weight = at::ones({2, 2}).requires_grad_();
  mask(weight, at::eye(2));
  const Tensor stored = stored_values(weight);
  EXPECT_FALSE(stored.key_set().has(kVirtualKey));
  EXPECT_EQ(stored.const_data_ptr(), weight.const_data_ptr());
  stored.sum().backward();
  EXPECT_TRUE(weight.grad().equal(at::ones({2, 2})));
}

TEST_F(Internals, APackedWeightRefusesItsMemoryAndGetsItBack) {
  const Tensor weight = at::randn({4, 8});
  const Tensor values = pack_at(weight, 8);
  EXPECT_THAT([&] { weight.data_ptr(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("torchsmash::dense")));
  unpack(weight);
  EXPECT_EQ(*weight.data_ptr<float>(), values[0][0].item<float>());
  EXPECT_TRUE(weight.t().equal(values.t()));
}

TEST_F(Internals, InferenceTensorsStayInferenceTensors) {
  Tensor made_inside;
  const Tensor made_outside = at::randn({4, 8});
  {
    const c10::InferenceMode inference;
    made_inside = at::randn({4, 8});
    pack_at(made_outside, 8);
  }
  const Tensor values = pack_at(made_inside, 8);
  EXPECT_TRUE(made_inside.is_inference());
  EXPECT_FALSE(made_outside.is_inference());
  EXPECT_TRUE(close(at::ones({1, 8}).matmul(made_inside.t()), values.sum(1).unsqueeze(0)));
  unpack(made_inside);
  EXPECT_TRUE(made_inside.equal(values));
}

}  // namespace
}  // namespace torchsmash::testing
