#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/io/detail/file/json_node.hpp>

// Which tensors DeepSpeed gives to Muon.
namespace keel::detail::deepspeed {

constexpr char const* muon_group(bool stacked) { return stacked ? "muon stacks" : "muon"; }

/// Of tied names, the first counts.
inline std::string group_under_muon(Tensor const& tensor) {
  std::string const name = lower_case(tensor.name);
  std::size_t const dimensions = tensor.shape.dims.size();
  bool const hidden =
      name.find("embed") == std::string::npos && name.find("lm_head") == std::string::npos;
  if (!tensor.options.group.empty() || tensor.options.frozen || dimensions < 2 || !hidden)
    return tensor.options.group;
  return muon_group(dimensions != 2 && dimensions != 4);
}

/// The same list in the same order, so that the program's `Param`s and `ScaleId`s still hold.
template <Element T>
struct MuonTensors : Parameters<T> {
  explicit MuonTensors(Parameters<T> const& params) {
    TensorList const& list = tensors_of(params);
    for (std::size_t index = 0; std::vector<std::string> const& names : list.names()) {
      Tensor tensor = list.all()[index++];
      tensor.options.group = group_under_muon(tensor);
      for (std::string const& name : names) {
        tensor.name = name;
        this->append(tensor);
      }
    }
    for (std::int32_t number = list.weight_scales(); number < list.scales(); ++number) {
      ScaledTensor const& scale = list.scaled(number);
      if (scale.largest == e4m3::format::largest) {
        this->template declare_scale<e4m3>(scale.name);
      } else {
        this->template declare_scale<e5m2>(scale.name);
      }
    }
  }
};

}  // namespace keel::detail::deepspeed
