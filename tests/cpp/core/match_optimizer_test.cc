#include "core/graph_builder.h"
#include "core/runs.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Thing group(const std::vector<Thing>& parameters, Thing::Children options = {}) {
  options.emplace_back("params", list(parameters));
  return dict(std::move(options));
}

// As adapters describe it: `state` is keyed by position. `declared` names its options.
Thing optimizer(const std::vector<Thing>& groups, Thing::Children state = {}, Value declared = {}) {
  return {{.kind = VertexKind::kOptimizer, .value = std::move(declared)},
          {{"param_groups", list(groups)}, {"state", dict(std::move(state))}}};
}

// Slots that show in a result where they came from.
Thing mark(const char* text) { return dict({{"of", text}}); }

class MatchOptimizer : public ::testing::Test {
 protected:
  Thing model_with(const Thing& opt) const { return dict({{"a", a_}, {"b", b_}, {"opt", opt}}); }

  Matched both(const Thing& saved, const Thing& live, MatchOptions options = {}) const {
    return {model_with(saved), model_with(live), std::move(options)};
  }

  Matched with_options(Thing::Children saved, Thing::Children live) const {
    return both(optimizer({group({a_}, std::move(saved))}),
                optimizer({group({a_}, std::move(live))}));
  }

  Matched with_slots(Thing::Children saved, Thing::Children live = {}) const {
    return both(optimizer({group({a_})}, {{"0", dict(std::move(saved))}}),
                optimizer({group({a_})}, {{"0", dict(std::move(live))}}));
  }

  static std::string state_of(const Matched& found) { return found.delivered("opt", "state"); }
  static std::string groups_of(const Matched& found) {
    return found.delivered("opt", "param_groups");
  }

  const Thing a_ = tensor();
  const Thing b_ = tensor();
  const Thing marked_ = optimizer({group({a_, b_})}, {{"0", mark("a")}, {"1", mark("b")}});
};

TEST_F(MatchOptimizer, SlotsFollowTheirParametersKey) {
  const Matched found = both(marked_, optimizer({group({b_, a_})}));
  EXPECT_EQ(state_of(found), "{0: {of: 'b'}, 1: {of: 'a'}}");
  EXPECT_EQ(found.lists(), "restored a b opt.state.a.of opt.state.b.of");
}

TEST_F(MatchOptimizer, SlotsFollowARename) {
  const Matched found =
      both(marked_, optimizer({group({a_, b_})}), {.renames = Renames({{"a", "b"}, {"b", "a"}})});
  EXPECT_EQ(state_of(found), "{0: {of: 'b'}, 1: {of: 'a'}}");
}

TEST_F(MatchOptimizer, ATiedParameterMayGoByAnotherOfItsKeys) {
  const Thing saved =
      dict({{"a", a_}, {"b", a_}, {"opt", optimizer({group({a_})}, {{"0", mark("a")}})}});
  const Thing live = optimizer({group({b_})});
  EXPECT_EQ(state_of(Matched(saved, dict({{"b", b_}, {"a", b_}, {"opt", live}}))),
            "{0: {of: 'a'}}");
  EXPECT_EQ(state_of(Matched(saved, dict({{"b", b_}, {"opt", live}}))), "{0: {of: 'a'}}");
}

TEST_F(MatchOptimizer, ParametersWithoutKeysOnOneSideGoByPosition) {
  const Thing live = optimizer({group({b_, a_})});
  const std::string in_order = "{0: {of: 'a'}, 1: {of: 'b'}}";
  EXPECT_EQ(state_of(Matched(dict({{"opt", marked_}}), model_with(live))), in_order);
  EXPECT_EQ(state_of(Matched(model_with(marked_), dict({{"opt", live}}))), in_order);
}

TEST_F(MatchOptimizer, PositionsCountOnlyIfTheNumbersAgree) {
  const Matched found(dict({{"opt", marked_}}), dict({{"opt", optimizer({group({a_})})}}));
  EXPECT_EQ(found.lists(),
            "missing opt.param_groups.0 opt.state.0; unused opt.state.0.of opt.state.1.of");
}

TEST_F(MatchOptimizer, DifferentKeysNeverPairButTheKeylessAmongThemDo) {
  const Matched found =
      both(optimizer({group({a_, tensor()})}, {{"0", mark("a")}, {"1", mark("?")}}),
           optimizer({group({b_, tensor()})}));
  EXPECT_EQ(state_of(found), "{1: {of: '?'}}");
  EXPECT_EQ(found.lists(),
            "restored a b opt.state.1.of; missing opt.state.b; unused opt.state.a.of");
}

TEST_F(MatchOptimizer, SlotsThatWereNotSavedAreClearedUnlessTheyAreNotSelected) {
  const Thing saved = optimizer({group({a_, b_})}, {{"1", mark("b")}});
  EXPECT_EQ(state_of(both(saved, marked_)), "{0: {}, 1: {of: 'b'}}");
  EXPECT_EQ(state_of(both(saved, marked_, {.selection = Selection({"opt.state.b"})})),
            "{1: {of: 'b'}}");
}

TEST_F(MatchOptimizer, StateOfNoParameterKeepsItsName) {
  const Matched found = both(optimizer({group({a_})}, {{"rounds", 7}}), optimizer({group({a_})}));
  EXPECT_EQ(state_of(found), "{0: {}, rounds: 7}");
}

TEST_F(MatchOptimizer, NewSlotsAreLikeTheirParameterExceptForTheStep) {
  const Matched found =
      with_slots({{"exp_avg", tensor()}, {"rows", tensor(5)}, {"step", tensor()}});
  EXPECT_EQ(state_of(found),
            "{0: {exp_avg: <opt.state.a.exp_avg -> like a>, rows: <opt.state.a.rows -> beside a>, "
            "step: <opt.state.a.step -> new>}}");
}

TEST_F(MatchOptimizer, ALiveSlotIsReusedOnlyIfItFitsExactly) {
  EXPECT_EQ(state_of(with_slots({{"m", tensor()}}, {{"m", tensor()}})),
            "{0: {m: <opt.state.a.m -> opt.state.a.m>}}");
  EXPECT_EQ(state_of(with_slots({{"m", tensor()}}, {{"m", tensor(2, DType::kFloat16)}})),
            "{0: {m: <opt.state.a.m -> like a>}}");
}

TEST_F(MatchOptimizer, AMomentOfAnotherShapeCostsOnlyItsParametersSlots) {
  const Thing misfit = dict({{"exp_avg", tensor(3)}, {"step", 1}});
  const Matched found =
      both(optimizer({group({a_, b_})}, {{"0", misfit}, {"1", mark("b")}}), marked_);
  EXPECT_EQ(found.lists(), "restored a b opt.state.b.of; mismatched opt.state.a.exp_avg");
  EXPECT_EQ(state_of(found), "{1: {of: 'b'}}");
}

TEST_F(MatchOptimizer, ALazyParametersMomentsHaveItsSavedShape) {
  const Thing lazy = tensor(0, DType::kFloat32, {.unallocated = true, .unshaped = true});
  const Matched found(
      dict({{"a", a_}, {"opt", optimizer({group({a_})}, {{"0", dict({{"sum", tensor()}})}})}}),
      dict({{"a", lazy}, {"opt", optimizer({group({lazy})})}}));
  EXPECT_EQ(state_of(found), "{0: {sum: <opt.state.a.sum -> like a>}}");
}

TEST_F(MatchOptimizer, ACastParameterTakesAlongTheMomentsOfItsDtype) {
  const Thing half = tensor(2, DType::kFloat16);
  const Thing slots =
      dict({{"m", tensor()}, {"step", tensor()}, {"wide", tensor(2, DType::kFloat64)}});
  const Matched found(dict({{"a", a_}, {"opt", optimizer({group({a_})}, {{"0", slots}})}}),
                      dict({{"a", half}, {"opt", optimizer({group({half})})}}), {.cast = true});
  EXPECT_THAT(found.status().cast, ElementsAre("a", "opt.state.a.m"));
  EXPECT_THAT(found.reads(), HasSubstr("opt.state.a.m -> like a as float16"));
}

TEST_F(MatchOptimizer, LbfgsNeedsItsSavedOrder) {
  const Thing saved =
      optimizer({group({a_, b_})}, {{"0", dict({{"old_dirs", list({tensor(4)})}})}});
  EXPECT_TRUE(both(saved, optimizer({group({a_, b_})})).status().is_complete());
  EXPECT_THAT(both(saved, optimizer({group({b_, a_})})).reason("opt"), HasSubstr("L-BFGS"));
}

TEST_F(MatchOptimizer, OptionsFollowTheirGroupsParameters) {
  const Thing saved = optimizer({group({a_}, {{"lr", 1}}), group({b_}, {{"lr", 2}})});
  Warnings warnings;
  EXPECT_EQ(groups_of(both(saved, saved)), "[{lr: 1}, {lr: 2}]");
  const Thing swapped = optimizer({group({b_}, {{"lr", 0}}), group({a_}, {{"lr", 0}})});
  EXPECT_EQ(groups_of(both(saved, swapped)), "[{lr: 2}, {lr: 1}]");
  EXPECT_THAT(warnings.lines, IsEmpty());
}

TEST_F(MatchOptimizer, AGroupMayBeSplitAndAnEmptyOneGoesByPosition) {
  const auto at = [](int rate, const std::vector<Thing>& parameters) {
    return group(parameters, {{"lr", rate}});
  };
  const Matched found = both(optimizer({at(1, {a_, b_}), at(2, {})}),
                             optimizer({at(0, {a_}), at(0, {}), at(0, {b_})}));
  EXPECT_EQ(groups_of(found), "[{lr: 1}, {lr: 2}, {lr: 1}]");
}

TEST_F(MatchOptimizer, GroupsMayBeMergedOnlyWithoutTheirOptions) {
  const Thing saved = optimizer({group({a_}), group({b_})}, {{"1", mark("b")}});
  EXPECT_THAT(both(saved, marked_).reason("opt.param_groups.0"), HasSubstr("groups 0 and 1"));
  EXPECT_EQ(state_of(both(saved, marked_, {.selection = Selection({"opt.state"})})),
            "{0: {}, 1: {of: 'b'}}");
}

TEST_F(MatchOptimizer, OptionsThatChooseAnImplementationStayLive) {
  const Matched found = with_options({{"lr", 1}, {"fused", true}}, {{"lr", 0}, {"foreach", true}});
  EXPECT_EQ(groups_of(found), "[{lr: 1}]");
  EXPECT_TRUE(found.status().is_complete());
}

TEST_F(MatchOptimizer, AnOptionOfOneSideIsAMismatchOnlyIfItChangesTheMathematics) {
  const std::string mismatch = "restored a b; mismatched opt.param_groups.0.momentum";
  EXPECT_EQ(with_options({{"momentum", 0.9}}, {}).lists(), mismatch);
  EXPECT_EQ(with_options({}, {{"momentum", 0.9}}).lists(), mismatch);
  EXPECT_EQ(groups_of(with_options({{"momentum", 0}}, {{"amsgrad", false}})), "[{momentum: 0}]");
  EXPECT_EQ(groups_of(with_options({{"initial_lr", 1}}, {{"label", "x"}})), "[{initial_lr: 1}]");
}

TEST_F(MatchOptimizer, ADeclaredOptionChangesTheMathematics) {
  const Thing custom = optimizer({group({a_}, {{"trust", 2}})}, {}, Value::list({"trust"}));
  const Thing plain = optimizer({group({a_})});
  EXPECT_THAT(both(custom, plain).status().mismatched, ElementsAre("opt.param_groups.0.trust"));
  EXPECT_THAT(both(plain, custom).status().mismatched, ElementsAre("opt.param_groups.0.trust"));
}

TEST_F(MatchOptimizer, AFixedOptionMustBeTheSameNumber) {
  const Thing::Children live = {{"maximize", Thing(false).with({.role = Role::kFixed})}};
  EXPECT_TRUE(with_options({{"maximize", 0}}, live).status().is_complete());
  EXPECT_THAT(with_options({{"maximize", true}}, live).reason("opt.param_groups.0.maximize"),
              HasSubstr("always has False"));
}

TEST_F(MatchOptimizer, AfterAMismatchedOptionNothingOfItIsRestored) {
  const Matched found =
      both(optimizer({group({a_}, {{"eps", 1}})}, {{"0", dict({{"m", tensor()}})}}),
           optimizer({group({a_})}));
  EXPECT_EQ(found.lists(), "restored a b; mismatched opt.param_groups.0.eps");
  EXPECT_EQ(found.reads(), "a -> a, b -> b");
  EXPECT_EQ(found.deliveries(), "");
}

TEST_F(MatchOptimizer, IsMissingOrMismatchedAsAWhole) {
  EXPECT_EQ(Matched(dict({}), dict({{"opt", marked_}})).lists(), "missing opt");
  EXPECT_EQ(both(dict({{"n", 1}}), marked_).lists(), "restored a b; mismatched opt");
}

}  // namespace
}  // namespace torchcairn::test
