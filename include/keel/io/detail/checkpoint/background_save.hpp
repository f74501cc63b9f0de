#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_save.hpp>
#include <keel/io/detail/checkpoint/host_copy.hpp>

namespace keel::detail::disk {

/// One rank's side of a save that a thread writes from a host copy.
///
/// That thread may not use the communicator, so the ranks meet in the hidden folder: each leaves a
/// receipt beside its flushed shard, and one that finds them all completes the checkpoint. None
/// waits for another, so a rank that has died hangs no one. They compare outcomes in `report`.
class BackgroundSave {
 public:
  /// Collective. Copies the run into `staging`, or into more memory if that is too small. A rank
  /// that can have none writes its part before it returns.
  BackgroundSave(RunState& state, std::string_view blob, Path folder, std::int64_t keep,
                 std::int64_t most_bytes, Staging staging)
      : rank_(state.rank()),
        world_(state.world()),
        folder_(std::move(folder)),
        manifest_(describe_run(state, state.counters())),
        staging_(std::move(staging)) {
    std::int64_t bytes = 0;
    together(state, [&] {
      blob_ = blob;
      bytes = HostCopy::bytes_for(part_.emplace(state, blob_).slices());
    });
    if (staging_.size() < bytes) staging_ = {};
    std::int64_t const lacking = bytes <= most_bytes && staging_.size() == 0 ? bytes : 0;
    if (share_machine(state, lacking).has_room && lacking > 0) staging_ = Staging(lacking);
    together(state, [&] {
      if (staging_.size() >= bytes) copy_.emplace(state, part_->slices(), staging_.data());
    });
    begin(state, keep);

    if (copy_) {
      start_thread();
    } else {
      note_ = concat("rank ", rank_, " could not have ", bytes,
                     " bytes for a host copy, so training waited while it wrote");
      run([&] { return write_from(state, *part_, partial_, manifest_.block_bytes); });
    }
  }

  BackgroundSave(BackgroundSave const&) = delete;
  BackgroundSave& operator=(BackgroundSave const&) = delete;
  ~BackgroundSave() { join(); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world() const { return world_; }
  [[nodiscard]] std::int64_t step() const { return manifest_.step(); }
  [[nodiscard]] bool written() const { return written_; }
  [[nodiscard]] bool reported() const { return reported_; }

  /// A run that has neither saved nor resumed may be about to take this one's place.
  [[nodiscard]] bool is_of(RunState const& state) const {
    std::string const& id = state.history().id;
    return state.rank() == rank_ && state.world() == world_ && (id.empty() || id == manifest_.run);
  }

  void join() {
    std::scoped_lock const lock(joining_);
    if (thread_.joinable()) thread_.join();
  }

  /// @pre `written()`.
  [[nodiscard]] Staging take_staging() { return std::move(staging_); }

  /// Gives every rank's text, as `RunState::all_gather` does.
  using Exchange = std::function<std::vector<std::string>(std::string const&)>;

  /// Collective the first time. Waits, and gives the same result or error on all ranks.
  SavedCheckpoint report(Exchange const& exchange) {
    if (!reported_) {
      join();
      outcomes_ = exchange(outcome_);
      // A network's file system may have shown no rank all the receipts.
      if (std::ranges::all_of(outcomes_, [](std::string const& text) {
            return has_returned(text) && from_text(text.substr(1))["saved"].is_null();
          })) {
        outcomes_ = exchange(rank_ > 0 ? outcome_ : outcome_of([&] { return conclude(true); }));
      }
      if (rank_ == 0 && !std::ranges::all_of(outcomes_, has_returned)) try_discard(partial_);
      reported_ = true;
    }
    SavedCheckpoint saved;
    std::string note;  // One rank speaks for all.
    for (std::string const& text : results_of(outcomes_)) {
      Json const result = from_text(text);
      if (!result["saved"].is_null()) saved = saved_from(result["saved"], folder_, step());
      if (note.empty()) note = result["note"].get<std::string>();
    }
    if (!note.empty()) saved.notes.push_back(note);
    return saved;
  }

 private:
  /// Rank 0 makes the hidden folder, and tells all what any of them needs to complete the save.
  void begin(RunState& state, std::int64_t keep) {
    Json const tree = from_text(from_first_rank(state, [&] {
      for (auto const& [name, value] : manifest_.counters) require_utf8(concat(name, "=", value));
      RunFolder run_folder(folder_, manifest_.run, state.history().folder);
      std::string const partial = run_folder.begin().filename().string();
      return to_text({{"partial", partial},
                      {"keep", keep},
                      {"known", run_folder.known()},
                      {"foreign", run_folder.foreign()},
                      {"run", manifest_.run},
                      {"counters", manifest_.counters},
                      {"settings", manifest_.settings}});
    }));
    JsonView const first(tree, folder_);
    partial_ = folder_ / first["partial"].text();
    keep_ = first["keep"].count();
    if (first["known"].boolean()) left_ = RunFolder::changed_since(folder_);
    foreign_ = texts_of(first["foreign"]);
    manifest_.run = first["run"].text();
    manifest_.counters = texts_by_name(first["counters"]);
    manifest_.settings = texts_of(first["settings"]);
    state.history().id = manifest_.run;
    state.history().folder = RunFolder::changed_since(folder_);
  }

  void start_thread() {
    auto const work = [this] {
      run([&] {
        return part_->write(partial_, manifest_.block_bytes,
                            [&](std::size_t slice) -> auto& { return copy_->of(slice); });
      });
    };
    try {
      thread_ = std::thread(work);
    } catch (std::system_error const&) {
      note_ =
          concat("rank ", rank_, " could not start a thread, so training waited while it wrote");
      work();
    }
  }

  void run(std::function<std::string()> const& write_shard) {
    outcome_ = outcome_of([&] {
      try {
        std::string const receipt = write_shard();
        File::create(receipt_of(rank_)).write(0, bytes_of(receipt));
      } catch (...) {
        // A full disk gets this space back now. The folder stays, so that others do not fail too.
        ::unlink((partial_ / part_->file()).c_str());
        throw;
      }
      return conclude(false);
    });
    written_ = true;
  }

  /// Completes the checkpoint, if that falls to this rank.
  std::string conclude(bool must) {
    Json saved;
    std::vector<std::string> const receipts = all_receipts();
    if (auto const manifest_file = receipts.empty() ? std::nullopt : claim()) {
      RunFolder run_folder(folder_, manifest_.run, left_, foreign_);
      try {
        for (int rank = 0; rank < world_; ++rank) std::filesystem::remove(receipt_of(rank));
        saved = complete(run_folder, partial_, *manifest_file, manifest_, receipts, keep_);
      } catch (...) {
        run_folder.try_remove(partial_);
        throw;
      }
    } else if (must) {
      fail_to("find every rank's part in", partial_, ENOENT);
    }
    return to_text({{"saved", saved}, {"note", note_}});
  }

  [[nodiscard]] Path receipt_of(int rank) const {
    return partial_ / receipt_names.name(rank, world_);
  }

  /// None unless all are there and whole. The rank that is writing one will look after that.
  [[nodiscard]] std::vector<std::string> all_receipts() const {
    auto const is_receipt = [](auto const& name) { return receipt_names.match(name).has_value(); };
    if (std::ranges::count_if(names_in(partial_), is_receipt) < world_) return {};
    std::vector<std::string> receipts;
    try {
      for (int rank = 0; rank < world_; ++rank) {
        if (!Json::accept(receipts.emplace_back(read_json_text(receipt_of(rank))))) return {};
      }
    } catch (std::system_error const& error) {
      if (!shows_other_rank(error)) throw;
      return {};
    }
    return receipts;
  }

  /// Only one rank can create the manifest.
  [[nodiscard]] std::optional<File> claim() const {
    try {
      return File::create(partial_ / manifest_name);
    } catch (std::system_error const& error) {
      if (!shows_other_rank(error)) throw;
      return {};
    }
  }

  /// Whether an error comes of another rank's completing the checkpoint first.
  static bool shows_other_rank(std::system_error const& error) {
    int const code = error.code().value();
    return code == EEXIST || code == ENOENT || code == ESTALE;
  }

  int rank_;
  int world_;
  Path folder_;
  Manifest manifest_;  ///< With no model.
  Staging staging_;
  std::string blob_;
  std::optional<RankPart> part_;
  std::optional<HostCopy> copy_;

  Path partial_;
  std::int64_t keep_ = 1;
  FolderAsLeft left_;
  std::vector<std::string> foreign_;

  std::string note_;
  std::string outcome_;  ///< The thread's, until it is joined.
  std::vector<std::string> outcomes_;
  std::atomic<bool> written_ = false;
  std::atomic<bool> reported_ = false;
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace keel::detail::disk
