#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/detail/regions.hpp>
#include <keel/core/shape.hpp>
#include <keel/core/small_float.hpp>

namespace keel {

/// The `e4m3` copy of a tensor's weights that the update also writes. It needs the policy `Fp8`.
enum class Fp8Copy : std::uint8_t {
  none,
  per_tensor,  ///< Under one delayed scale. Of a declared tensor, an `Engine` lends only this copy.
  mxfp8,       ///< With an `e8m0` for each 32 elements of a row, whose length is a multiple of 32.
};

/// The enumerator's name.
constexpr char const* name_of(Fp8Copy copy) {
  if (copy == Fp8Copy::none) return "none";
  return copy == Fp8Copy::per_tensor ? "per_tensor" : "mxfp8";
}

/// How steps treat one tensor.
struct TensorOptions {
  bool decay = true;       ///< Whether the rule's weight decay applies.
  bool frozen = false;     ///< No step reads or writes a frozen tensor, and it holds no state.
  std::string group = {};  ///< The `Group` whose settings it uses; empty for the optimizer's own.
  /// The layer that an `Engine` lends a declared tensor with. The empty name is the root unit,
  /// which is open for a whole pass: the place for a tensor that several layers use.
  std::string unit = {};
  /// For an `Optimizer` with a communicator: several ranks hold this tensor, and only rank
  /// `counted_on` adds it to the norm.
  bool replicated = false;
  int counted_on = 0;
  Fp8Copy fp8 = Fp8Copy::none;

  friend bool operator==(TensorOptions const&, TensorOptions const&) = default;
};

/// A declared tensor, by which a pass finds it without a search.
template <Element T>
struct Param {
  std::size_t index = SIZE_MAX;  ///< Its place among the list's distinct tensors.
};

/// The delayed scale of an activation or a gradient that the model casts to `Code`.
template <Fp8Type Code>
struct ScaleId {
  std::size_t index = SIZE_MAX;  ///< Its place among the list's declared scales.
};

namespace detail {

/// A tensor that is cast under a delayed scale.
struct ScaledTensor {
  std::string name;
  std::uint32_t largest;  ///< Of its format, as the bits of a float.

  friend bool operator==(ScaledTensor const&, ScaledTensor const&) = default;
};

struct Tensor {
  std::string name;
  Shape shape;
  TensorOptions options;
  void* weights = nullptr;
  void* grads = nullptr;
  DType weight_type = DType::f32;
  DType grad_type = DType::f32;
  bool declared = false;  ///< An engine holds it, so it has no addresses here.
  std::int64_t count = 0;
  std::int64_t origin = 0;  ///< Elements in the tensors before it.
  std::int32_t scale = -1;  ///< The number of its copy's delayed scale.

  [[nodiscard, gnu::cold]] Region weight_region() const {
    return {concat("the weight array of '", name, "'"), weights, declared ? 0 : count, weight_type};
  }
  [[nodiscard, gnu::cold]] Region grad_region() const {
    return {concat("the gradient of '", name, "'"), grads, grads != nullptr ? count : 0, grad_type};
  }
};

/// Distinct tensors in the order of their registration, and every name that they go by.
class TensorList {
 public:
  [[nodiscard]] std::vector<Tensor> const& all() const { return tensors_; }
  [[nodiscard]] std::int64_t elements() const { return elements_; }

  // Delayed scales are numbered with those of the weights first.

  [[nodiscard]] std::int32_t weight_scales() const {
    return static_cast<std::int32_t>(weight_scales_.size());
  }
  [[nodiscard]] std::int32_t scales() const {
    return weight_scales() + static_cast<std::int32_t>(declared_scales_.size());
  }
  [[nodiscard]] ScaledTensor const& scaled(std::int32_t number) const {
    auto const index = static_cast<std::size_t>(number);
    return number < weight_scales() ? weight_scales_[index]
                                    : declared_scales_[index - weight_scales_.size()];
  }

  template <Fp8Type Code>
  [[nodiscard]] std::int32_t number_of(ScaleId<Code> id) const {
    if (id.index >= declared_scales_.size() ||
        declared_scales_[id.index].largest != Code::format::largest)
      refuse("this ScaleId is not from the run's own Parameters");
    return weight_scales() + static_cast<std::int32_t>(id.index);
  }

  [[nodiscard]] bool has(std::string_view name) const { return names_.contains(name); }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    auto const found = names_.find(name);
    if (found == names_.end()) refuse("there is no tensor named '", name, "'");
    return found->second;
  }

  /// Each tensor's names, with its own first and then those tied to it.
  [[nodiscard]] std::vector<std::vector<std::string>> names() const {
    std::vector<std::vector<std::string>> lists;
    lists.reserve(tensors_.size());
    for (Tensor const& tensor : tensors_) lists.push_back({tensor.name});
    for (auto const& [name, index] : names_) {
      if (name != tensors_[index].name) lists[index].push_back(name);
    }
    return lists;
  }

  /// The tensor that holds an element, given its position among all elements.
  [[nodiscard]] Tensor const& at_position(std::int64_t position) const {
    return *std::ranges::partition_point(
        tensors_, [&](Tensor const& tensor) { return tensor.origin + tensor.count <= position; });
  }

  /// Refuses a list that differs from this one in more than its addresses and gradient types.
  void check_same_model(TensorList const& other) const {
    if (other.tensors_.size() != tensors_.size()) {
      refuse("the new list has ", other.tensors_.size(), " distinct tensors, not ",
             tensors_.size());
    }
    if (other.declared_scales_ != declared_scales_) refuse("the declared scales have changed");
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      Tensor const& was = tensors_[i];
      Tensor const& is = other.tensors_[i];
      if (is.name != was.name)
        refuse("tensor ", i, " is now '", is.name, "', not '", was.name, "'");
      if (is.shape != was.shape || is.weight_type != was.weight_type) {
        refuse("'", is.name, "' is now ", name_of(is.weight_type), " ", to_string(is.shape),
               ", not ", name_of(was.weight_type), " ", to_string(was.shape));
      }
      if (is.declared != was.declared)
        refuse("'", is.name, "' is now ", is.declared ? "declared" : "borrowed", ", but was not");
      if (is.options != was.options) refuse("the options of '", is.name, "' have changed");
    }
  }

 private:
  friend class ParameterList;

  std::vector<Tensor> tensors_;
  std::map<std::string, std::size_t, std::less<>> names_;
  std::int64_t elements_ = 0;
  std::vector<ScaledTensor> weight_scales_;
  std::vector<ScaledTensor> declared_scales_;
};

/// The base of `Parameters`, which builds the list that the library copies.
class ParameterList {
 public:
  /// The number of distinct tensors: tied names count once.
  [[nodiscard]] std::size_t size() const { return list_.all().size(); }

  /// The number of elements in those tensors.
  [[nodiscard]] std::int64_t elements() const { return list_.elements(); }

  /// Adds a delayed scale for the policy `Fp8` to keep, under a name that no tensor or other scale
  /// has. `Code` is `e4m3`, as for an activation, or `e5m2`, as for a gradient.
  /// @throws std::invalid_argument for an empty or repeated name.
  template <Fp8Type Code>
  ScaleId<Code> declare_scale(std::string_view name) {
    if (name.empty()) refuse("scale ", list_.declared_scales_.size(), " has an empty name");
    check_new(std::string(name));
    scale_names_.emplace(name);
    list_.declared_scales_.push_back({std::string(name), Code::format::largest});
    return {list_.declared_scales_.size() - 1};
  }

  friend TensorList const& tensors_of(ParameterList const& params) { return params.list_; }

 protected:
  /// Leaves the list as it was if the tensor is refused.
  [[gnu::cold]] void append(Tensor tensor) {
    if (tensor.name.empty()) refuse("tensor ", list_.tensors_.size(), " has an empty name");
    check_new(tensor.name);
    tensor.count = checked_count(tensor.name, tensor.shape);
    check_copy(tensor);
    tensor.origin = list_.elements_;
    Region weights = tensor.weight_region();
    Region grads = tensor.grad_region();
    weights.check();
    grads.check();
    if (tie(tensor)) return;
    if (tensor.count > max_elements - list_.elements_) {
      refuse("'", tensor.name, "' takes the model past 2^43 elements");
    }
    RegionSet::check_apart(grads, weights);
    regions_.check_clear(grads);
    regions_.insert(std::move(weights));
    regions_.insert(std::move(grads));
    if (tensor.count > 0 && !tensor.declared)
      by_weights_.emplace(tensor.weights, list_.tensors_.size());
    list_.names_.emplace(tensor.name, list_.tensors_.size());
    list_.elements_ += tensor.count;
    if (tensor.options.fp8 == Fp8Copy::per_tensor) {
      tensor.scale = list_.weight_scales();
      list_.weight_scales_.push_back({tensor.name, E4m3::largest});
    }
    list_.tensors_.push_back(std::move(tensor));
  }

 private:
  void check_new(std::string const& name) const {
    if (list_.names_.contains(name) || scale_names_.contains(name))
      refuse("the name '", name, "' is added twice");
  }

  static void check_copy(Tensor const& tensor) {
    Fp8Copy const copy = tensor.options.fp8;
    if (copy > Fp8Copy::mxfp8)
      refuse("'", tensor.name, "' asks for the unknown Fp8Copy ", static_cast<int>(copy));
    if (copy != Fp8Copy::none && tensor.options.frozen)
      refuse("'", tensor.name,
             "' is frozen, so no update would write its fp8 copy; quantize it once");
    auto const& dims = tensor.shape.dims;
    if (copy == Fp8Copy::mxfp8 && (dims.empty() || dims.back() % block_size != 0)) {
      refuse("'", tensor.name, "' has the shape ", to_string(tensor.shape),
             ", but an MXFP8 copy needs rows that are a multiple of 32");
    }
  }

  /// Makes the name an alias if the same weights are already here.
  [[gnu::cold]] bool tie(Tensor const& tensor) {
    auto const found = by_weights_.find(tensor.weights);
    if (found == by_weights_.end()) return false;
    Tensor const& first = list_.tensors_[found->second];
    if (first.count != tensor.count || first.weight_type != tensor.weight_type) return false;
    if (first.grads != tensor.grads || first.grad_type != tensor.grad_type) {
      refuse("'", tensor.name, "' shares its weights with '", first.name,
             "' but not its gradient (", tensor.grads, " and ", first.grads,
             "); add both uses into one gradient buffer");
    }
    if (first.options != tensor.options) {
      refuse("'", tensor.name, "' is tied to '", first.name, "' but has different options");
    }
    list_.names_.emplace(tensor.name, found->second);
    return true;
  }

  TensorList list_;
  std::map<void const*, std::size_t> by_weights_;
  std::set<std::string> scale_names_;
  RegionSet regions_;
};

}  // namespace detail

/// An element type that a `Parameters<T>` takes: `T`'s format, or `float`.
template <class U, class T>
concept ElementOf = Element<U> && (dtype_of<U> == dtype_of<T> || dtype_of<U> == DType::f32);

/// The named tensors of a model whose low-precision type is `T`.
///
/// Memory is borrowed and names are copied. An optimizer copies the list, which need not outlive
/// it.
template <Element T>
class Parameters : public detail::ParameterList {
 public:
  /// Borrows `weights` and `grads`, two arrays of `shape` in the back end's memory, each of `T` or
  /// `float`. The same two under a second name are tied: counted and updated once.
  /// @throws std::invalid_argument for an empty or repeated name, a bad size or pointer, or any
  /// other overlap. The list is then unchanged.
  template <ElementOf<T> W, ElementOf<T> G>
  void add(std::string_view name, W* weights, G* grads, Shape shape, TensorOptions options = {}) {
    append({std::string(name), std::move(shape), std::move(options), weights, grads, dtype_of<W>,
            dtype_of<G>});
  }

  /// Adds a tensor that has no gradient: a frozen one, or one that `rebind` will give a gradient.
  template <ElementOf<T> W>
  void add(std::string_view name, W* weights, std::nullptr_t, Shape shape,
           TensorOptions options = {}) {
    add(name, weights, static_cast<W*>(nullptr), std::move(shape), std::move(options));
  }

  /// Adds a tensor that an `Engine` will hold, with weights and gradients of type `U`.
  /// @returns the handle by which a `Pass` lends them.
  /// @throws std::invalid_argument for an empty or repeated name, or a bad size.
  template <ElementOf<T> U = T>
  Param<U> declare(std::string_view name, Shape shape, TensorOptions options = {}) {
    append({std::string(name), std::move(shape), std::move(options), nullptr, nullptr, dtype_of<U>,
            dtype_of<U>, true});
    return {size() - 1};
  }
};

}  // namespace keel
