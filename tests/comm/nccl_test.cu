// keel::Nccl against a mock of NCCL, which can hang wherever the real one does.

#include <atomic>
#include <chrono>
#include <thread>

#include <keel/comm/nccl.cuh>

#include "support/catch.hpp"

namespace test {

/// Each case is a process of its own, and the threads that hang are never joined.
struct Mock {
  std::atomic<int> version = NCCL_VERSION(2, 28, 0);
  std::atomic<bool> init_hangs = false, finalize_hangs = false, destroy_hangs = false,
                    abort_hangs = false, peer_dead = false;
  std::atomic<int> blocking = -1, polls = 0, finalized = 0, destroyed = 0, aborted = 0;
} mock;

void wait_while(std::atomic<bool> const& stuck) {
  while (stuck) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

ncclComm_t mock_comm() { return reinterpret_cast<ncclComm_t>(&mock); }

}  // namespace test

using test::mock;

ncclResult_t ncclGetVersion(int* version) { return *version = mock.version, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t /*comm*/, int* rank) { return *rank = 0, ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t /*comm*/, int* count) { return *count = 1, ncclSuccess; }
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int /*size*/, ncclUniqueId /*id*/, int /*rank*/) {
  test::wait_while(mock.init_hangs);
  mock.blocking = 1;
  return *comm = test::mock_comm(), ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int /*size*/, ncclUniqueId /*id*/,
                                    int /*rank*/, ncclConfig_t* config) {
  mock.blocking = config->blocking;
  return *comm = test::mock_comm(), ncclInProgress;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* result) {
  ++mock.polls;
  return *result = ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) {
  ++mock.finalized;
  test::wait_while(mock.finalize_hangs);
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t /*comm*/) {
  ++mock.destroyed;
  test::wait_while(mock.destroy_hangs);
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t /*comm*/) {
  ++mock.aborted;
  mock.peer_dead = false;
  test::wait_while(mock.abort_hangs);
  return ncclSuccess;
}

namespace test {
namespace {

constexpr keel::NcclOptions quick{.timeout_seconds = 1};

cudaStream_t start(int version = NCCL_VERSION(2, 28, 0)) {
  cudaStream_t stream = nullptr;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess) {
    if (std::getenv("KEEL_REQUIRE_GPU") != nullptr) FAIL("there is no CUDA device");
    skip("there is no CUDA device");
  }
  mock.version = version;
  for (auto* flag :
       {&mock.init_hangs, &mock.finalize_hangs, &mock.destroy_hangs, &mock.abort_hangs})
    *flag = false;
  for (auto* count : {&mock.polls, &mock.finalized, &mock.destroyed, &mock.aborted}) *count = 0;
  return stream;
}

keel::Nccl created() { return keel::Nccl::create("unused", keel::Launch{}, quick); }

}  // namespace

TEST_CASE("the NCCL that is found at run time decides whether a communicator blocks") {
  for (auto const& [minor, blocking] : {std::pair(13, 1), {14, 1}, {26, 1}, {27, 0}}) {
    start(NCCL_VERSION(2, minor, 5));
    created();
    CHECK(mock.blocking == blocking);
    CHECK(mock.finalized == (minor >= 14 ? 1 : 0));
    CHECK((mock.destroyed == 1 && mock.aborted == 0));
  }
}

TEST_CASE("a blocking start-up has the time limit too") {
  start(NCCL_VERSION(2, 21, 5));
  mock.init_hangs = true;
  check_refused<keel::CommError>(created, {"start-up", "no answer within 1 s"});
}

TEST_CASE("a communicator's end waits neither for peers nor for a live graph") {
  start();
  mock.destroy_hangs = true;
  created();
  CHECK((mock.destroyed == 1 && mock.aborted == 0));
  mock.finalize_hangs = mock.abort_hangs = true;
  created();
  CHECK((mock.destroyed == 1 && mock.aborted == 1));
}

TEST_CASE("a call that never returns is aborted, although the abort never returns either") {
  cudaStream_t const stream = start();
  mock.abort_hangs = mock.peer_dead = true;
  keel::Nccl const nccl(mock_comm(), quick);
  auto const blocked = [&] {
    nccl.call(stream, [](ncclComm_t /*comm*/) { return wait_while(mock.peer_dead), ncclSuccess; });
  };
  check_refused<keel::CommError>(blocked, {"no answer within 1 s"});
  CHECK(nccl.aborted());
  check_refused<keel::CommError>(blocked, {"no answer within 1 s"});
  CHECK(mock.aborted == 1);
}

TEST_CASE("a borrowed communicator is not polled, and is not ended") {
  cudaStream_t const stream = start();
  {
    keel::Nccl const nccl(mock_comm(), quick);
    nccl.call(stream, [](ncclComm_t /*comm*/) { return ncclSuccess; });
    nccl.call(stream, [](ncclComm_t /*comm*/) { return ncclSuccess; });
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
  CHECK(mock.polls + mock.finalized + mock.destroyed + mock.aborted == 0);
}

}  // namespace test
