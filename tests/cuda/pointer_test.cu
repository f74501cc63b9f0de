#include "support/model.hpp"

namespace test {

TEST_CASE("host pointers are refused by name") {
  Single<float> const model({1, 2});
  std::vector<float> pageable(2);
  float* pinned = nullptr;
  REQUIRE(cudaMallocHost(&pinned, 8) == cudaSuccess);
  for (float* const host : {pageable.data(), pinned}) {
    std::string const address = keel::detail::concat(static_cast<void const*>(host));
    keel::Parameters<float> params;
    params.add("proj", model.weights.data(), host, 2);
    check_refused([&] { return Plain<float, keel::Sgd>{backend(), params}; },
                  {"gradient of 'proj'", address, "host memory"});
    check_refused([&] { return keel::grad_stats(backend(), host, 2); }, {"grad_stats", address});

    Plain<float, keel::Sgd> opt{backend(), model.params};
    check_refused([&] { opt.step_async(host); }, {"the loss", address});
    check_refused([&] { opt.set_lr(host); }, {"set_lr", address});
    CHECK(opt.attempts() == 0);
  }
  cudaFreeHost(pinned);
}

TEST_CASE("an allocator of host memory is refused") {
  Single<float> const model({1, 2});
  keel::Cuda const lending{backend().stream, std::pmr::new_delete_resource()};
  check_refused([&] { return Plain<float, keel::Sgd>{lending, model.params}; }, {"Cuda.memory"});
}

TEST_CASE("managed memory and CUDA's own bf16 are accepted") {
  keel::Cuda const cuda = backend();
  __nv_bfloat16* memory = nullptr;
  REQUIRE(cudaMallocManaged(&memory, 4) == cudaSuccess);
  memory[0] = 1.0F;
  memory[1] = 4.0F;
  keel::Parameters<__nv_bfloat16> params;
  params.add("w", memory, memory + 1, 1);
  keel::Optimizer opt{cuda, params, keel::AdamW{.lr = 0.5, .weight_decay = 0}};
  CHECK(opt.step().grad_norm == 4);
  CHECK(static_cast<float>(memory[0]) == 0.5F);
  cudaFree(memory);
}

}  // namespace test
