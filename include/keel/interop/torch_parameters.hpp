#pragma once

#include <torch/ordered_dict.h>
#include <torch/types.h>

#include <functional>
#include <string>
#include <utility>

#include <keel/core/parameters.hpp>

namespace keel {

template <>
struct ElementTraits<at::Half> : detail::HasDType<DType::f16> {};
template <>
struct ElementTraits<at::BFloat16> : detail::HasDType<DType::bf16> {};

/// A module's `named_parameters()`, each of type `T` or `float`. Under autocast all are `float`.
///
/// A parameter that does not require a gradient is frozen. One under several names is tied.
template <Element T = float>
struct TorchParameters {
  using Named = torch::OrderedDict<std::string, at::Tensor>;
  using Chooser = std::function<TensorOptions(std::string const&, at::Tensor const&)>;

  Named named;
  Chooser options;  ///< Gives a parameter its group and decay, by its first name. May be empty.

  explicit TorchParameters(Named parameters, Chooser chooser = {})
      : named(std::move(parameters)), options(std::move(chooser)) {}
};

}  // namespace keel
