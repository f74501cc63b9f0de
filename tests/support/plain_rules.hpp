#pragma once

#include <cmath>

#include <keel/policy/rules.hpp>

// The update rules as their papers and PyTorch state them, in float64.
namespace test {

struct PlainElement {
  double weight = 0;
  double first = 0;
  double second = 0;
};

inline void plain_step(keel::Adam const& r, int t, double g, PlainElement& e) {
  g += r.weight_decay * e.weight;
  e.first = r.beta1 * e.first + (1 - r.beta1) * g;
  e.second = r.beta2 * e.second + (1 - r.beta2) * g * g;
  e.weight -= r.lr * (e.first / (1 - std::pow(r.beta1, t))) /
              (std::sqrt(e.second / (1 - std::pow(r.beta2, t))) + r.eps);
}

inline void plain_step(keel::AdamW const& r, int t, double g, PlainElement& e) {
  e.weight *= 1 - r.lr * r.weight_decay;
  plain_step(keel::Adam{r.lr, r.beta1, r.beta2, r.eps, 0}, t, g, e);
}

inline void plain_step(keel::Sgd const& r, int /*t*/, double g, PlainElement& e) {
  g += r.weight_decay * e.weight;
  e.first = r.momentum * e.first + g;
  e.weight -= r.lr * (r.nesterov ? g + r.momentum * e.first : e.first);
}

inline void plain_step(keel::Lion const& r, int /*t*/, double g, PlainElement& e) {
  double const direction = r.beta1 * e.first + (1 - r.beta1) * g;
  e.weight *= 1 - r.lr * r.weight_decay;
  if (direction != 0) e.weight -= std::copysign(r.lr, direction);
  e.first = r.beta2 * e.first + (1 - r.beta2) * g;
}

}  // namespace test
