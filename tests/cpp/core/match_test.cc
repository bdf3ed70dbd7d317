#include "core/graph_builder.h"
#include "support.h"

namespace torchcairn::test {
namespace {

using ::testing::HasSubstr;

constexpr DType kFloat = DType::kFloat32;
constexpr DType kHalf = DType::kFloat16;

Thing receiver(Thing thing) { return std::move(thing).with({.role = Role::kVariable}); }
Thing fixed(Thing thing) { return std::move(thing).with({.role = Role::kFixed}); }
Thing twice(const Thing& thing) { return dict({{"a", thing}, {"b", thing}}); }
Thing under_x(const Thing& thing) { return dict({{"x", thing}}); }

Matched at_x(const Thing& saved, const Thing& live, MatchOptions options = {}) {
  return {under_x(saved), under_x(live), std::move(options)};
}

TEST(Match, SortsEveryKeyIntoOneList) {
  const Matched found(dict({{"old", tensor(1)}, {"same", tensor(2)}, {"wider", tensor(2)}}),
                      dict({{"new", tensor(1)}, {"same", tensor(2)}, {"wider", tensor(3)}}));
  EXPECT_EQ(found.lists(), "restored same; missing new; mismatched wider; unused old");
  EXPECT_EQ(found.reason("wider"), "saved float32[2], live float32[3]");
  EXPECT_EQ(found.reads(), "same -> same");
  EXPECT_EQ(found.deliveries(), "");
}

TEST(Match, GoesByKeyWhateverTheContainers) {
  const Matched found(dict({{"m", module({{"0.w", tensor()}})}, {"empty", dict({})}}),
                      dict({{"m", list({dict({{"w", tensor()}})})}, {"bare", list({})}}));
  EXPECT_EQ(found.lists(), "restored m.0.w");
}

TEST(Match, NeverReportsTheSaveCounter) {
  const auto counted = [](int count) { return under_x(Thing(count).of_type(kSaveCounterType)); };
  EXPECT_EQ(Matched(counted(3), dict({})).lists(), "");
  EXPECT_EQ(Matched(dict({}), counted(0)).lists(), "");
  EXPECT_EQ(Matched(counted(3), counted(0)).lists(), "");
  EXPECT_EQ(Matched(counted(3), counted(0)).deliveries(), "x = 3");
}

TEST(Status, SuggestsOnlyARenameThatHelps) {
  const Matched wrapped(dict({{"module.a.w", tensor()}, {"module.b.w", tensor()}}),
                        dict({{"a.w", tensor()}, {"b.w", tensor()}}));
  EXPECT_EQ(wrapped.status().suggested_rename(),
            (std::pair<std::string, std::string>("module", "")));
  const Matched unrelated(dict({{"a", tensor()}}), dict({{"b", tensor()}}));
  EXPECT_EQ(unrelated.status().suggested_rename(), std::nullopt);
}

TEST(MatchTensor, ConvertsADtypeOnlyOnRequest) {
  EXPECT_THAT(at_x(tensor(), tensor(2, kHalf)).reason("x"), HasSubstr("Pass .cast = true"));
  const Matched cast = at_x(tensor(), tensor(2, kHalf), {.cast = true});
  EXPECT_EQ(cast.lists(), "restored x; cast x");
  EXPECT_EQ(cast.reads(), "x -> x as float16");
  EXPECT_EQ(at_x(tensor(), tensor(3, kHalf), {.cast = true}).lists(), "mismatched x");
}

TEST(MatchTensor, NeverDropsAnImaginaryPartOrConvertsOpaqueBits) {
  const auto cast = [](DType from, DType to) {
    return at_x(tensor(2, from), tensor(2, to), {.cast = true});
  };
  EXPECT_EQ(cast(kFloat, DType::kComplex64).lists(), "restored x; cast x");
  EXPECT_THAT(cast(DType::kComplex64, kFloat).reason("x"), HasSubstr("cannot be cast"));
  EXPECT_EQ(cast(DType::kFloat4E2M1FNx2, kFloat).lists(), "mismatched x");
  EXPECT_EQ(cast(kFloat, DType::kFloat4E2M1FNx2).lists(), "mismatched x");
}

TEST(MatchTensor, OneStoredNarrowerFitsBothItsDtypes) {
  const Thing saved = tensor({.dtype = kFloat, .stored_dtype = kHalf, .shape = {2}});
  EXPECT_EQ(at_x(saved, tensor(2, kFloat)).lists(), "restored x");
  EXPECT_EQ(at_x(saved, tensor(2, kHalf)).lists(), "restored x; cast x");
  EXPECT_EQ(at_x(saved, tensor(2, DType::kBFloat16)).lists(), "mismatched x");
}

TEST(MatchTensor, AnotherKindIsOneMismatchAndAnEmptyContainerIsNothing) {
  EXPECT_EQ(at_x(3, tensor()).reason("x"), "saved the value 3, live a float32[2] tensor");
  EXPECT_EQ(at_x(list({tensor(), 1}), tensor()).lists(), "mismatched x");
  EXPECT_EQ(at_x(dict({}), tensor()).lists(), "missing x");
}

TEST(MatchTensor, OneWithoutMemoryIsDeliveredAndALazyOneTakesAnyShape) {
  const Thing meta = tensor(2, kFloat, {.unallocated = true});
  const Thing lazy = tensor(0, kFloat, {.unallocated = true, .unshaped = true});
  EXPECT_EQ(at_x(tensor(2), meta).deliveries(), "x = <x -> like x>");
  EXPECT_EQ(at_x(tensor(5), meta).lists(), "mismatched x");
  EXPECT_EQ(at_x(tensor(5), lazy).deliveries(), "x = <x -> like x>");
}

TEST(MatchTensor, OverlappingElementsAreNeverWritten) {
  const Matched found = at_x(tensor(), tensor(2, kFloat, {.overlapping = true}));
  EXPECT_THAT(found.reason("x"), HasSubstr("share memory"));
  EXPECT_EQ(found.reads(), "");
}

TEST(MatchTies, AreReadOnceAndNeedOnlyOneKeyOnEitherSide) {
  const Thing only_b = dict({{"b", tensor()}});
  EXPECT_EQ(Matched(twice(tensor()), twice(tensor())).reads(), "a -> a");
  EXPECT_EQ(Matched(only_b, twice(tensor())).lists(), "restored a b");
  EXPECT_EQ(Matched(twice(tensor()), only_b).lists(), "restored b");
}

TEST(MatchTies, OneSavedTensorFillsSeveralLiveOnes) {
  const Matched found(twice(tensor()), dict({{"a", tensor()}, {"b", tensor()}}));
  EXPECT_EQ(found.reads(), "a -> a, a -> b");
}

TEST(MatchTies, ConflictUnlessTheSavedBytesAreTheSame) {
  const Thing apart = dict({{"a", tensor()}, {"b", tensor()}});
  const Matched differing(apart, twice(tensor()));
  EXPECT_EQ(differing.lists(), "mismatched a b");
  EXPECT_EQ(differing.reads(), "");

  const MatchOptions equal{.cast = true, .same_contents = [](TensorId, TensorId) { return true; }};
  EXPECT_EQ(Matched(apart, twice(tensor()), equal).lists(), "restored a b");
  EXPECT_EQ(Matched(apart, twice(tensor()), equal).reads(), "a -> a");
  const Thing two_dtypes = dict({{"a", tensor()}, {"b", tensor(2, DType::kInt32)}});
  EXPECT_EQ(Matched(two_dtypes, twice(tensor()), equal).lists(), "mismatched a b");
}

TEST(MatchTies, ASharedObjectIsDeliveredOnceAndNeedsOneKey) {
  const Thing live = twice(receiver(0));
  EXPECT_EQ(Matched(dict({{"a", 1}, {"b", 1}}), live).deliveries(), "a = 1");
  EXPECT_EQ(Matched(dict({{"b", 1}}), live).lists(), "restored b");
  EXPECT_EQ(Matched(dict({{"a", 1}, {"b", 2}}), live).lists(), "restored a; mismatched b");
}

TEST(MatchValue, TakesAnyValueButOnlyNoneTakesATensor) {
  EXPECT_EQ(at_x("text", 0).deliveries(), "x = 'text'");
  EXPECT_THAT(at_x(tensor(), 0).reason("x"), HasSubstr("Wrap it in Value"));
  EXPECT_EQ(at_x(list({1, 2}), 0).lists(), "mismatched x");
  EXPECT_EQ(at_x(list({1, tensor()}), Value()).deliveries(), "x = [1, <x.1 -> new>]");
}

TEST(MatchValue, AFixedOneMustBeEqualAlready) {
  EXPECT_EQ(at_x(1, fixed(1)).lists(), "restored x");
  EXPECT_EQ(at_x(1, fixed(1)).deliveries(), "");
  EXPECT_THAT(at_x(2, fixed(1)).reason("x"), HasSubstr("it is a constant"));
  EXPECT_EQ(Matched(dict({}), under_x(fixed(1))).lists(), "missing x");
}

TEST(MatchContainer, IsFilledItemByItemWhereThatCanWork) {
  EXPECT_EQ(at_x(list({1, 2}), list({0, 0})).deliveries(), "x.0 = 1, x.1 = 2");
  EXPECT_EQ(at_x(dict({{"a", 1}, {"b", 2}}), dict({{"a", 0}})).lists(), "restored x.a; unused x.b");
}

TEST(MatchContainer, IsReplacedIfEmptyImmutableOrOfAnotherLength) {
  EXPECT_EQ(at_x(dict({{"a", 1}}), dict({})).deliveries(), "x = {a: 1}");
  EXPECT_EQ(at_x(tuple({1, 2}), tuple({0, 0}).with({.role = Role::kImmutable})).deliveries(),
            "x = [1, 2]");
  EXPECT_EQ(at_x(list({1, 2, 3}), list({0})).deliveries(), "x = [1, 2, 3]");
  EXPECT_EQ(at_x(list({}), list({0})).deliveries(), "x = []");
  EXPECT_EQ(at_x(Value(), list({0})).deliveries(), "x = None");
}

TEST(MatchContainer, IsKeptIfFixedOrIfItHoldsATensor) {
  const Thing saved = list({1, tensor(), 3});
  EXPECT_EQ(at_x(saved, list({0, tensor()})).lists(), "restored x.0 x.1; unused x.2");
  EXPECT_EQ(at_x(saved, fixed(list({0}))).lists(), "restored x.0; unused x.1 x.2");
}

TEST(MatchContainer, IsKeptIfOfAnotherKindOrOnlyPartlySelected) {
  EXPECT_EQ(at_x(dict({{"a", 1}}), list({})).lists(), "unused x.a");
  const Matched part = at_x(list({1, 2, 3}), list({0, 0}), {.selection = Selection({"x.1"})});
  EXPECT_EQ(part.deliveries(), "x.1 = 2");
}

TEST(MatchContainer, TheTopDictIsNeverReplaced) {
  EXPECT_EQ(Matched(under_x(1), dict({})).lists(), "unused x");
}

TEST(MatchReceiver, GetsAllThatWasSavedInTensorsOfItsOwn) {
  const Matched found =
      at_x(dict({{"same", tensor()}, {"wider", tensor(3)}, {"more", tensor()}}),
           receiver(dict({{"same", tensor(2, kHalf)}, {"wider", tensor()}, {"less", 0}})));
  EXPECT_EQ(found.lists(), "restored x.more x.same x.wider");
  EXPECT_EQ(found.reads(), "x.more -> new, x.same -> like x.same, x.wider -> beside x.wider");
}

TEST(MatchReceiver, KeepsSavedTies) {
  EXPECT_EQ(at_x(twice(tensor()), receiver(0)).reads(), "x.a -> new");
}

TEST(MatchReceiver, IsMissingAsAWhole) {
  EXPECT_EQ(Matched(dict({}), under_x(receiver(twice(tensor())))).lists(), "missing x");
}

TEST(MatchReceiver, AResizableOneIsFilledInPlaceOnlyIfItFitsExactly) {
  const Thing live = tensor().with({.role = Role::kVariable, .resizable = true});
  EXPECT_EQ(at_x(tensor(), live).reads(), "x -> x");
  EXPECT_EQ(at_x(tensor(3), live).reads(), "x -> beside x");
  EXPECT_EQ(at_x(tensor(2, kHalf), live, {.cast = true}).reads(), "x -> like x");
}

TEST(MatchReceiver, AResizableOneLeavesASharedTensorToThePlainKeyInEitherOrder) {
  const Thing plain = tensor();
  const Thing resizable = plain.alias().with({.role = Role::kVariable, .resizable = true});
  const Thing tied = tensor();
  for (const Thing& live :
       {dict({{"a", resizable}, {"b", plain}}), dict({{"b", plain}, {"a", resizable}})}) {
    const Matched apart(dict({{"a", tensor()}, {"b", tensor()}}), live);
    EXPECT_EQ(apart.lists(), "restored a b");
    EXPECT_THAT(apart.reads(), testing::MatchesRegex("a -> like ., b -> ."));
    EXPECT_THAT(Matched(dict({{"a", tied}, {"b", tied}}), live).reads(),
                testing::MatchesRegex("a -> ."));
  }
}

TEST(MatchReceiver, GathersItsKeysFromAFlatCheckpoint) {
  const Matched found(dict({{"x.a.b", 1}, {"x.c", 2}, {"xy", 3}}), under_x(receiver(0)));
  EXPECT_EQ(found.deliveries(), "x = {a.b: 1, c: 2}");
  EXPECT_EQ(found.lists(), "restored x.a.b x.c; unused xy");
}

TEST(MatchReceiver, AModuleGetsAFlatDictWithItsExtraStateWhole) {
  const Thing saved = dict({{"a", dict({{"w", 1}})}, {"_extra_state", dict({{"n", 2}})}});
  EXPECT_EQ(at_x(saved, receiver(module({}))).deliveries(), "x = {_extra_state: {n: 2}, a.w: 1}");
}

TEST(MatchReceiver, LeavesAnIndependentChildToItself) {
  const Matched found =
      at_x(dict({{"n", 1}, {"w", tensor()}}),
           receiver(dict({{"n", 0}, {"w", tensor().with({.independent = true})}})));
  EXPECT_EQ(found.deliveries(), "x = {n: 1}");
  EXPECT_EQ(found.reads(), "x.w -> x.w");
}

TEST(MatchReceiver, FollowsARenameInsideIt) {
  const Matched found =
      at_x(dict({{"old", 1}}), receiver(0), {.renames = Renames({{"x.old", "x.new"}, {"y", "z"}})});
  EXPECT_EQ(found.deliveries(), "x = {new: 1}");
}

TEST(MatchPending, AreUnusedKeysWhoseNearestLiveAncestorIsAttachable) {
  const Thing saved = dict({{"x.late.w", 1}, {"x.plain.v", 1}, {"x.plain.w", 1}, {"y", 1}});
  const Thing live = under_x(dict({{"plain", dict({{"w", 0}})}}).with({.attachable = true}));
  EXPECT_EQ(Matched(saved, live).lists(),
            "restored x.plain.w; unused x.late.w x.plain.v y; pending x.late.w");
}

TEST(MatchSelect, IgnoresAllElseOnBothSides) {
  const Matched found(dict({{"a.w", 1}, {"a.old", 1}, {"ab", 1}, {"c", 1}}),
                      dict({{"a.w", 0}, {"a.new", 0}, {"ab", 0}, {"d", 0}}),
                      {.selection = Selection({"a"})});
  EXPECT_EQ(found.lists(), "restored a.w; missing a.new; unused a.old");
}

TEST(MatchSelect, RefusesAPrefixThatSelectsNothing) {
  EXPECT_FAILS(at_x(1, 0, {.selection = Selection({"y"})}), NotFoundError, "nothing under 'y'");
}

TEST(MatchRename, SelectsBySavedKeysAndReportsLiveOnes) {
  const Matched found(
      dict({{"model.w", tensor()}, {"model.old", 1}, {"w", tensor()}}), dict({{"w", tensor()}}),
      {.selection = Selection({"model"}), .renames = Renames({{"model", ""}, {"y", "z"}})});
  EXPECT_EQ(found.lists(), "restored w; unused old");
  EXPECT_EQ(found.reads(), "model.w -> w");
}

TEST(MatchRename, CanSwapKeysButNotMergeThem) {
  const Thing state = dict({{"a", 1}, {"b", 2}});
  EXPECT_EQ(Matched(state, state, {.renames = Renames({{"a", "b"}, {"b", "a"}})}).deliveries(),
            "a = 2, b = 1");
  EXPECT_FAILS(Matched(state, state, {.renames = Renames({{"a", "c"}, {"b", "c"}})}),
               InvalidArgumentError, "would both restore 'c'");
}

TEST(MatchRename, MergesKeysWhoseValuesAreEqual) {
  const Matched found(dict({{"a", 1}, {"b", 1}}), dict({{"b", 0}}),
                      {.renames = Renames({{"a", "b"}, {"y", "z"}})});
  EXPECT_EQ(found.lists(), "restored b");
}

TEST(MatchWithin, ConsidersOnlyOneLiveKey) {
  const Matched found(dict({{"a", dict({{"w", 1}, {"old", 1}})}, {"b", 1}, {"c", 1}}),
                      dict({{"a", dict({{"w", 0}, {"new", 0}})}, {"b", 0}, {"d", 0}}),
                      {.within = "a"});
  EXPECT_EQ(found.lists(), "restored a.w; missing a.new; unused a.old");
  EXPECT_EQ(at_x(list({1, 2}), list({0}), {.within = "x.0"}).deliveries(), "x.0 = 1");
}

TEST(MatchByName, FindsAFlatCheckpointsTensorsInTheOneModuleThatHasTheName) {
  const Thing::Children saved = {{"bias", tensor()}, {"weight", tensor()}};
  const Thing live = dict({{"a", module({{"bias", tensor()}, {"weight", tensor()}})},
                           {"b", module({{"weight", tensor()}})}});
  EXPECT_EQ(Matched(dict(saved).of_type(kFlatType), live, {.by_name = true}).reads(),
            "bias -> a.bias");
  EXPECT_EQ(Matched(dict(saved).of_type(kFlatType), live).reads(), "");
  EXPECT_EQ(Matched(dict(saved), live, {.by_name = true}).reads(), "");
}

TEST(MatchByName, YieldsToAWholeKey) {
  const Thing saved = dict({{"w", tensor()}, {"x.w", tensor()}}).of_type(kFlatType);
  const Matched found(saved, under_x(module({{"w", tensor()}})), {.by_name = true});
  EXPECT_EQ(found.lists(), "restored x.w; unused w");
}

TEST(MatchPerRank, EachRankGetsItsOwn) {
  const Matched found = at_x(per_rank({10, 11}), per_rank({0}), {.rank = 1, .world_size = 2});
  EXPECT_EQ(found.lists(), "restored x");
  EXPECT_EQ(found.deliveries(), "x = 11");
}

TEST(MatchPerRank, AnotherNumberOfRanksIsAnErrorUnlessItKeepsOrWraps) {
  const auto resized = [](VertexTraits traits) {
    return at_x(per_rank({10, 11}), per_rank({0}).with(traits), {.rank = 3, .world_size = 4});
  };
  EXPECT_EQ(resized({}).lists(), "mismatched x");
  EXPECT_THAT(resized({}).reason("x"), HasSubstr("each of 2 ranks, but there are 4"));
  EXPECT_EQ(resized({.on_resize = OnResize::kNothing}).lists(), "");
  EXPECT_EQ(resized({.on_resize = OnResize::kNothing}).deliveries(), "");
  EXPECT_EQ(resized({.on_resize = OnResize::kRankModuloSaved}).deliveries(), "x = 11");
}

TEST(MatchPerRank, AResizeIsNoErrorForStateThatIsNotWanted) {
  const Thing saved = dict({{"x", per_rank({10, 11})}, {"y", 1}});
  const Thing live = dict({{"x", per_rank({0})}, {"y", 0}});
  EXPECT_EQ(Matched(saved, dict({{"y", 0}})).lists(), "restored y; unused x");
  EXPECT_EQ(Matched(saved, live, {.selection = Selection({"y"})}).lists(), "restored y");
  EXPECT_EQ(Matched(saved, live, {.within = "y"}).lists(), "restored y");
}

TEST(MatchPerRank, ARanksOwnTensorWinsOverTheCommonOneThatItIsTiedTo) {
  const Thing tied = tensor();
  const Matched found(dict({{"a", tensor()}, {"b", per_rank({tensor(), tensor()})}}),
                      dict({{"a", tied}, {"b", per_rank({tied})}}), {.rank = 1, .world_size = 2});
  EXPECT_EQ(found.lists(), "restored a b");
  EXPECT_EQ(found.reads(), "b.1 -> a");
}

}  // namespace
}  // namespace torchcairn::test
