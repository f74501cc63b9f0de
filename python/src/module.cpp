// keel_torch._core: addresses, counts and element types in; reports out. It knows no PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <keel/core/explain.hpp>

#include "bind_casts.hpp"
#include "cpu_kernels.hpp"
#include "int8_slot.hpp"
#include "step.hpp"

namespace keel::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class P, std::copyable T>
  requires std::is_aggregate_v<P>
struct Field {
  char const* name;
  T P::* member;
};

template <class P, std::copyable T>
  requires std::is_aggregate_v<P>
Field<P, T> field(char const* name, T P::* member) {
  return {name, member};
}

/// A policy as a frozen class with C++'s defaults, which can be printed and pickled.
template <std::copyable P, std::copyable... T>
void bind_policy(nb::module_& module, char const* name, char const* doc, Field<P, T>... fields) {
  nb::class_<P> type(module, name, doc);
  type.def(
      "__init__",
      [=](P* self, T... values) {
        P policy;
        ((policy.*fields.member = values), ...);
        policy.validate();
        new (self) P(policy);
      },
      (nb::arg(fields.name) = P{}.*fields.member)...);
  (type.def_ro(fields.name, fields.member), ...);
  type.def("__reduce__", [=](P const& self) {
    return nb::make_tuple(nb::type<P>(), nb::make_tuple(self.*fields.member...));
  });
  type.def("__repr__", [=](P const& self) {
    std::string const text = (detail::concat(", ", fields.name, "=", self.*fields.member) + ...);
    return detail::concat(name, "(", text.substr(2), ")");
  });
}

void bind_policies(nb::module_& module) {
  using D = DynamicScale;
  bind_policy(module, "DynamicScale",
              "Lowers the scale when gradients overflow, and raises it after `window` updates.",
              field("initial", &D::initial), field("window", &D::window),
              field("hysteresis", &D::hysteresis), field("floor", &D::floor), field("cap", &D::cap),
              field("growth", &D::growth), field("backoff", &D::backoff));
  using H = HeadroomScale;
  bind_policy(module, "HeadroomScale", "Sets the scale from the largest gradient that it measures.",
              field("initial", &H::initial), field("headroom", &H::headroom),
              field("window", &H::window), field("floor", &H::floor), field("cap", &H::cap));
  using S = SpikeGuard;
  bind_policy(module, "SpikeGuard",
              "Skips a step whose loss or norm is far above its recent level.",
              field("deviations", &S::deviations), field("loss_factor", &S::loss_factor),
              field("norm_factor", &S::norm_factor), field("window", &S::window),
              field("warmup", &S::warmup), field("adopt_after", &S::adopt_after),
              field("loss_size", &S::loss_size));
  using G = DivergenceGuard;
  bind_policy(module, "DivergenceGuard",
              "Reports a loss that has stayed well above its best level.", field("rise", &G::rise),
              field("deviations", &G::deviations), field("patience", &G::patience),
              field("window", &G::window), field("adopt_after", &G::adopt_after),
              field("loss_size", &G::loss_size));
  using R = Rollback;
  bind_policy(module, "Rollback",
              "Goes back to a snapshot from before the trouble, at a lower rate.",
              field("every", &R::every), field("keep", &R::keep), field("budget", &R::budget),
              field("lr_factor", &R::lr_factor), field("skips", &R::skips));
  using Z = ZClip;
  bind_policy(module, "ZClip", "Clips a gradient norm that stands out from its own history.",
              field("threshold", &Z::threshold), field("smoothing", &Z::smoothing),
              field("warmup", &Z::warmup));
  bind_policy(module, "WeightAverage", "Keeps an exponential average of the weights, in fp32.",
              field("decay", &WeightAverage::decay));
}

void bind_descriptions(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("f32", DType::f32)
      .value("f16", DType::f16)
      .value("bf16", DType::bf16);
  nb::enum_<StateKind>(module, "StateKind")
      .value("fp32", StateKind::fp32)
      .value("remainder", StateKind::remainder)
      .value("stochastic", StateKind::stochastic)
      .value("int8", StateKind::int8)
      .value("stochastic_int8", StateKind::stochastic_int8);
  nb::enum_<RuleKind>(module, "RuleKind")
      .value("adamw", RuleKind::adamw)
      .value("adam", RuleKind::adam)
      .value("sgd", RuleKind::sgd)
      .value("lion", RuleKind::lion)
      .value("unscale", RuleKind::unscale)
      .value("lamb", RuleKind::lamb);
  nb::class_<AnyRule>(module, "Rule")
      .def(nb::init<double, RuleKind, double, double, double, double, bool, bool, bool, bool, bool,
                    bool>(),
           "lr"_a, "kind"_a, "beta1"_a = 0.0, "beta2"_a = 0.0, "eps"_a = 0.0,
           "weight_decay"_a = 0.0, "nesterov"_a = false, "maximize"_a = false,
           "bias_correction"_a = true, "grad_averaging"_a = true, "always_adapt"_a = false,
           "trust_clip"_a = false)
      .def("validate", &AnyRule::validate)
      .def_prop_ro("slots", &AnyRule::slots_used);
  nb::enum_<MuonScale>(module, "MuonScale")
      .value("original", MuonScale::original)
      .value("match_rms_adamw", MuonScale::match_rms_adamw)
      .value("spectral", MuonScale::spectral);
  nb::class_<MuonRule>(module, "MuonRule")
      .def(
          "__init__",
          [](MuonRule* self, double lr, double momentum, double weight_decay, bool nesterov,
             MuonScale scale, bool transposed, decltype(Muon::split) split, int iterations,
             decltype(Muon::polynomial) polynomial, double eps, DType precision, bool stacked) {
            new (self) MuonRule{{lr, momentum, weight_decay, nesterov, scale, transposed, split,
                                 iterations, polynomial, eps, precision, stacked}};
          },
          "lr"_a, "momentum"_a, "weight_decay"_a, "nesterov"_a, "scale"_a, "transposed"_a,
          "split"_a, "iterations"_a, "polynomial"_a, "eps"_a, "precision"_a, "stacked"_a)
      .def("validate", &MuonRule::validate)
      .def_prop_ro("slots", [](MuonRule const& /*self*/) { return Muon::slots; });
  nb::class_<Settings>(module, "Settings")
      .def(
          nb::init<decltype(Settings::loss_scale), std::optional<double>, std::optional<SpikeGuard>,
                   std::optional<DivergenceGuard>, std::optional<Rollback>, std::int64_t, StateKind,
                   std::int64_t, std::optional<ZClip>, std::optional<WeightAverage>>(),
          "loss_scale"_a = nb::none(), "max_grad_norm"_a = nb::none(), "spikes"_a = nb::none(),
          "divergence"_a = nb::none(), "rollback"_a = nb::none(),
          "skip_budget"_a = Options{}.skip_budget, "state"_a = StateKind::fp32, "seed"_a = 0,
          "zclip"_a = nb::none(), "average"_a = nb::none());
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<std::string, std::vector<std::int64_t>, std::size_t>(), "name"_a, "shape"_a,
           "group"_a);
  nb::class_<Shard>(module, "Shard")
      .def(nb::init<std::size_t, DType, std::int64_t, std::int64_t, bool, std::uintptr_t,
                    std::vector<std::uintptr_t>>(),
           "tensor"_a, "dtype"_a, "offset"_a, "count"_a, "in_norm"_a, "weights"_a, "state"_a);
}

/// The fields of `keel_torch.Report`. `probe` names the module that `watch` gave.
nb::dict report_fields(StepReport report, std::string const& probe) {
  report.probe = probe;
  auto const known = [](std::int64_t value) {
    return value >= 0 ? std::optional(value) : std::nullopt;
  };
  nb::dict fields;
  fields["applied"] = report.applied();
  fields["cause"] = report.cause != Cause::none ? nb::cast(name_of(report.cause)) : nb::none();
  fields["tensor"] = report.tensor.empty() ? nb::none() : nb::cast(report.tensor);
  fields["index"] = known(report.index);
  fields["probe"] = probe.empty() ? nb::none() : nb::cast(probe);
  fields["rank"] = known(report.rank);
  fields["loss"] = report.has_loss ? std::optional(report.loss) : std::nullopt;
  fields["grad_norm"] = report.grad_norm;
  fields["max_grad"] = report.max_grad;
  fields["clip_factor"] = report.clip_factor;
  fields["lr"] = report.lr;
  fields["loss_scale"] = report.loss_scale;
  fields["next_loss_scale"] = report.next_loss_scale;
  fields["attempts"] = report.attempts;
  fields["updates"] = report.updates;
  fields["skips"] = report.skips;
  fields["skips_in_a_row"] = report.skips_in_a_row;
  fields["non_finite"] = report.non_finite;
  fields["rolled_back"] = report.action == Action::roll_back;
  fields["rollbacks"] = report.rollbacks;
  fields["fatal"] = report.fatal;
  fields["line"] = to_string(report);
  fields["remedy"] = remedy(report);
  fields["explanation"] = explain(report);
  return fields;
}

void bind_int8_slot(nb::module_& module) {
  module.attr("INT8_BLOCK") = detail::block_size;
  nb::class_<Int8Slot>(module, "Int8Slot")
      .def(nb::init<std::uintptr_t, std::uintptr_t, std::int64_t, int>(), "codes"_a, "scales"_a,
           "count"_a, "slot"_a)
      .def("read", &Int8Slot::read, "bf16_values"_a, Unlocked())
      .def("write", &Int8Slot::write, "fp32_values"_a, Unlocked());
}

void bind_tensor_pass(nb::module_& module) {
  nb::class_<detail::HeldPiece>(module, "Piece")
      .def(nb::init<int, std::size_t, std::int64_t, std::int64_t>(), "rank"_a, "tensor"_a,
           "offset"_a, "count"_a);
  nb::class_<detail::Peers>(module, "Peers")
      .def(nb::init<int, int, bool, std::vector<detail::HeldPiece>>(), "rank"_a, "world"_a,
           "sharded"_a, "pieces"_a);
  using L = Library;
  nb::class_<L>(module, "Library")
      .def(nb::init<bool, decltype(L::product), decltype(L::normalise), decltype(L::scale),
                    decltype(L::add), decltype(L::all_reduce), decltype(L::all_to_all),
                    decltype(L::broadcast)>(),
           "has_bf16"_a, "product"_a, "normalise"_a, "scale"_a, "add"_a, "all_reduce"_a,
           "all_to_all"_a, "broadcast"_a);
}

void bind_step(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels").def("run_on", &Kernels::run_on, "place"_a);
  module.def("kernels", &cpu_kernels, "The CPU's kernels.");
  module.def(
      "prefer_huge_pages",
      [](std::uintptr_t data, std::size_t bytes) { prefer_huge_pages(at_address(data), bytes); },
      "address"_a, "bytes"_a);
  module.attr("RECORD_BYTES") = sizeof(detail::StepRecord);

  nb::class_<StepReport>(module, "Result").def("fields", &report_fields, "probe"_a);
  nb::class_<Step>(module, "Step")
      .def(nb::init<Kernels&, Allocator const&, Settings const&, std::vector<GroupRule>,
                    std::vector<Tensor> const&, std::vector<Shard> const&, int, int,
                    detail::Peers const&, Library>(),
           "kernels"_a, "allocate"_a, "settings"_a, "rules"_a, "tensors"_a, "shards"_a, "rank"_a,
           "world"_a, "peers"_a, "library"_a, nb::keep_alive<1, 2>())
      .def("set_rule", &Step::set_rule, "group"_a, "rule"_a)
      .def("move_weights", &Step::move_weights, "addresses"_a)
      .def("measure", &Step::measure, "grads"_a, "loss"_a = 0, "watched"_a = 0, Unlocked())
      .def("finish", &Step::finish, Unlocked())
      .def("result", &Step::result, Unlocked())
      .def("clear_error", &Step::clear_error, Unlocked())
      .def("continue_from", &Step::continue_from, "earlier"_a, Unlocked())
      .def("counters", &Step::counters, Unlocked())
      .def("load", &Step::load, "counters"_a, Unlocked())
      .def("load_scale", &Step::load_scale, "counters"_a, Unlocked())
      .def("describe", &Step::describe)
      .def("loss_scale_address", [](Step const& step) { return address_of(step.loss_scale()); })
      .def("steps_address", [](Step const& step) { return address_of(step.steps()); })
      .def(
          "rate_address",
          [](Step const& step, std::size_t group) { return address_of(step.rate(group)); },
          "group"_a)
      .def("own_record_address", [](Step const& step) { return address_of(step.own_record()); })
      .def("all_records_address", [](Step const& step) { return address_of(step.all_records()); });
}

}  // namespace
}  // namespace keel::python

NB_MODULE(_core, module) {             // NOLINT(performance-unnecessary-value-param)
  nanobind::set_leak_warnings(false);  // PyTorch keeps optimizers alive past the interpreter's end.
  keel::python::bind_policies(module);
  keel::python::bind_descriptions(module);
  keel::python::bind_int8_slot(module);
  keel::python::bind_tensor_pass(module);
  keel::python::bind_step(module);
  keel::python::bind_casts(module);
}
