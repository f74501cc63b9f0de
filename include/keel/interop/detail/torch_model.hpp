#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/autocast_mode.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/interop/detail/torch_device.hpp>
#include <keel/interop/detail/torch_tensor.hpp>
#include <keel/interop/torch_parameters.hpp>
#include <keel/policy/fp8.hpp>
#include <keel/policy/weight_average.hpp>

namespace keel::detail {

template <class... Policies>
struct TakesPolicies : std::true_type {
  static_assert(!(std::same_as<Policies, Fp8> || ...),
                "keel: a LibTorch module cannot read fp8 copies. Leave keel::Fp8 out.");
  static_assert(!(std::same_as<Policies, WeightAverage> || ...),
                "keel: a LibTorch archive has no place for an average. Leave keel::WeightAverage "
                "out, or use keel::Optimizer or keel::Engine.");
};

/// One parameter, and how keel last left it. LibTorch counts the writes to each tensor.
struct TorchEntry {
  std::vector<std::string> names;
  at::Tensor parameter;
  TensorOptions options;
  bool frozen_by_torch = false;
  FlatArray weights = {};
  FlatArray grad = {};
  void const* address = nullptr;
  std::int64_t version = 0;
  at::Tensor cleared_grad = {};
  std::int64_t cleared_version = 0;

  [[nodiscard]] std::string const& name() const { return names.front(); }

  /// Whether other code has written to the weights, or replaced them.
  [[nodiscard]] bool written() const {
    return parameter._version() != version || parameter.data_ptr() != address;
  }

  /// Whether a backward pass has reached it since `note_cleared`.
  [[nodiscard]] bool used() const {
    at::Tensor const& now = parameter.grad();
    return now.defined() && !(now.is_same(cleared_grad) && now._version() == cleared_version);
  }

  /// Follows keel's clearing of `grad`, which may be a copy.
  void clear_original() const {
    if (grad.copied()) parameter.grad().detach().zero_();
  }

  void note_cleared() {
    cleared_grad = parameter.grad();
    if (cleared_grad.defined()) cleared_version = cleared_grad._version();
  }
};

/// Keeps an optimizer's borrowed arrays in step with a module's parameters.
template <Backend B, Element T>
class TorchModel {
 public:
  /// Frozen tensors matter only to saving, loading and the start of a run.
  enum class Which : std::uint8_t { trained, all };

  /// The optimizer is built on `list()`, and `give_back` must follow.
  TorchModel(B backend, TorchParameters<T> const& params) : device_(backend) {
    std::map<void const*, std::size_t> places;
    for (auto const& item : params.named) {
      at::Tensor const& tensor = item.value();
      if (!tensor.defined()) continue;
      if (!tensor.requires_grad() && !has_element_of<T>(tensor)) {
        foreign_.insert(item.key(), tensor);
        continue;
      }
      auto const [place, first] = places.try_emplace(tensor.unsafeGetTensorImpl(), entries_.size());
      if (first) {
        TensorOptions options =
            params.options ? params.options(item.key(), tensor) : TensorOptions{};
        bool const frozen_by_torch = !tensor.requires_grad() && !options.frozen;
        options.frozen |= frozen_by_torch;
        entries_.push_back({{}, tensor, std::move(options), frozen_by_torch});
      }
      entries_[place->second].names.push_back(item.key());
    }
    if (entries_.empty()) refuse("TorchParameters holds no parameter to train");
    gather(Which::all);
    moved_ = false;
    device_.follow();
  }

  /// The arrays as they were last gathered.
  [[nodiscard]] Parameters<T> list() const {
    Parameters<T> params;
    for (TorchEntry const& entry : entries_) {
      for (std::string const& name : entry.names) {
        entry.weights.visit<T>([&](auto* weights) {
          auto const add = [&](auto grads) {
            params.add(name, weights, grads, entry.parameter.sizes().vec(), entry.options);
          };
          entry.grad.tensor().defined() ? entry.grad.visit<T>(add) : add(nullptr);
        });
      }
    }
    return params;
  }

  /// Finds the weights and gradients where they are now.
  void gather(Which which) {
    bool const trains = which == Which::trained;  // Saving and transferring must outlast a thaw.
    for (auto const& item : foreign_)
      if (trains && item.value().requires_grad()) refuse_thawed(item.key());
    Claims claims;
    for (TorchEntry& entry : entries_) {
      if (!entry.options.frozen || which == Which::all) gather_weights(entry);
      if (!entry.options.frozen) {
        gather_gradient(entry, claims);
      } else if (trains && entry.frozen_by_torch && entry.parameter.requires_grad()) {
        refuse_thawed(entry.name());
      }
    }
  }

  void free_gradients() {
    for (TorchEntry& entry : entries_) entry.parameter.mutable_grad().reset();
  }

  /// Tells an optimizer or engine of any array that has moved.
  template <class Owner>
    requires requires(Owner owner, Parameters<T> params) { owner.rebind(params); }
  void rebind(Owner& owner) {
    if (moved_) owner.rebind(list());
    moved_ = false;
  }

  /// Runs keel's `work` in order with LibTorch's, on what has been gathered.
  template <std::invocable Work>
  void in_order(Work work) const {
    device_.follow();
    finally(work, [&] { device_.lead(); });
  }

  /// The same for work that changes the weights.
  template <std::invocable Work>
  void updating(Which which, Work work) {
    device_.follow();
    std::vector<TorchEntry*> written;
    for (TorchEntry& entry : entries_)
      if (entry.written()) written.push_back(&entry);
    finally(
        [&] {
          work();
          written.clear();
        },
        [&] {
          give_back(which);
          // Work that was refused has not seen those writes.
          for (TorchEntry* const entry : written) entry->version = -1;
        });
  }

  /// Lets LibTorch see new weights.
  void give_back(Which which) {
    device_.lead();
    for (TorchEntry const& entry : entries_) {
      if (entry.options.frozen && which != Which::all) continue;
      entry.weights.give(entry.parameter);
      // Autograd then refuses a backward pass through the old values.
      entry.parameter.unsafeGetTensorImpl()->bump_version();
    }
    // Only now, because views of one buffer share a count.
    for (TorchEntry& entry : entries_) {
      entry.version = entry.parameter._version();
      entry.address = entry.parameter.data_ptr();
    }
    at::autocast::clear_cache();  // It holds casts of the old values.
  }

  /// `loss` times the scale at `address`, in fp32 at least.
  [[nodiscard]] at::Tensor scale(at::Tensor const& loss, float const* address) const {
    if (!loss.defined()) refuse("the loss to be scaled is an undefined tensor");
    device_.lead();
    at::Tensor const view = at::from_blob(const_cast<float*>(address), {},
                                          at::dtype(at::kFloat).device(device_.device()));
    // A copy, because autograd keeps it for the backward pass.
    return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * view.clone();
  }

  /// A loss as the one float that keel reads.
  [[nodiscard]] at::Tensor as_float(at::Tensor const& loss) const {
    if (!loss.defined()) refuse("the loss is an undefined tensor");
    if (loss.numel() != 1)
      refuse("the loss must be one number, but has the shape ",
             to_string(Shape(loss.sizes().vec())));
    return loss.detach().to(device_.device(), at::kFloat);
  }

  [[nodiscard]] TorchDevice<B> const& device() const { return device_; }
  [[nodiscard]] std::vector<TorchEntry>& entries() { return entries_; }

 private:
  /// The ends of the gradients seen so far, by their starts.
  using Claims = std::map<std::byte const*, std::byte const*>;

  template <std::invocable Work, std::invocable After>
  static void finally(Work const& work, After const& after) {
    try {
      work();
    } catch (...) {
      after();
      throw;
    }
    after();
  }

  [[noreturn]] static void refuse_thawed(std::string const& name) {
    refuse("'", name,
           "' has no state, because it required no gradient when the optimizer was built; "
           "build a new one and call transfer_state, or build it first and freeze the parameter "
           "afterwards");
  }

  /// False if a contiguous gradient overlaps an earlier one.
  static bool claim(Claims& claims, at::Tensor const& grad) {
    if (!grad.is_contiguous() || grad.numel() == 0) return true;
    auto const* const begin = static_cast<std::byte const*>(grad.const_data_ptr());
    auto const after = claims.lower_bound(begin + grad.nbytes());
    if (after != claims.begin() && std::less{}(begin, std::prev(after)->second)) return false;
    return claims.emplace(begin, begin + grad.nbytes()).second;
  }

  void gather_weights(TorchEntry& entry) {
    check_torch_tensor<T>("the parameter", entry.name(), entry.parameter, device_.device());
    if (at::has_internal_overlap(entry.parameter) == at::MemOverlap::Yes) {
      refuse("elements of '", entry.name(), "' share memory: its strides are ",
             to_string(Shape(entry.parameter.strides().vec())));
    }
    moved_ |= entry.weights.take(entry.parameter);
  }

  void gather_gradient(TorchEntry& entry, Claims& claims) {
    at::Tensor& grad = entry.parameter.mutable_grad();
    if (grad.defined()) {
      check_torch_tensor<T>("the gradient of", entry.name(), grad, device_.device());
      if (grad.sizes() != entry.parameter.sizes()) {
        refuse("the gradient of '", entry.name(), "' has the shape ",
               to_string(Shape(grad.sizes().vec())), ", not ",
               to_string(Shape(entry.parameter.sizes().vec())));
      }
      // Autograd can hand views of one buffer to two parameters.
      if (at::has_internal_overlap(grad) == at::MemOverlap::Yes || !claim(claims, grad))
        grad = grad.detach().clone();
    }
    moved_ |= entry.grad.take(grad);
  }

  TorchDevice<B> device_;
  std::vector<TorchEntry> entries_;
  typename TorchParameters<T>::Named foreign_;  ///< Frozen, and of types that keel cannot train.
  bool moved_ = false;                          ///< Since the owner was last told.
};

}  // namespace keel::detail
