#include "python/handlers.h"

#include <atomic>
#include <exception>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "base/pages.h"
#include "python/dispatcher.h"
#include "runtime/calls/calls.h"
#include "runtime/calls/filter_grad.h"
#include "runtime/checks/function_check.h"
#include "runtime/staging/packed.h"
#include "xla/ffi/api/ffi.h"

namespace ane {
namespace {

namespace ffi = xla::ffi;

Array::Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return Array::Type::kF32;
    case ffi::F16:
      return Array::Type::kF16;
    case ffi::BF16:
      return Array::Type::kBF16;
    case ffi::PRED:
      return Array::Type::kPred;
    case ffi::U32:
      return Array::Type::kU32;
    default:
      return Array::Type::kOther;
  }
}

Array Borrow(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  if (buffer.element_type() == ffi::U8)
    return FromBlocks(buffer.untyped_data(), {shape.begin(), shape.end()});
  return {TypeOf(buffer.element_type()), buffer.untyped_data(), {shape.begin(), shape.end()}};
}

template <class T>
T Unwrap(ffi::ErrorOr<T> decoded) {
  if (!decoded.has_value()) throw std::invalid_argument(decoded.error().message());
  return *decoded;
}

std::vector<Array> BorrowAll(ffi::RemainingArgs args) {
  std::vector<Array> operands;
  for (size_t i = 0; i < args.size(); ++i) operands.push_back(Borrow(Unwrap(args.get<ffi::AnyBuffer>(i))));
  return operands;
}

std::vector<Array> BorrowAll(ffi::RemainingRets rets) {
  std::vector<Array> results;
  for (size_t i = 0; i < rets.size(); ++i) {
    const ffi::AnyBuffer result = *Unwrap(rets.get<ffi::AnyBuffer>(i));
    ExpectToFill(result.untyped_data(), result.size_bytes());
    results.push_back(Borrow(result));
  }
  return results;
}

// XLA's wrappers catch nothing. `subject` is called only on failure.
template <class Subject, class Body>
ffi::Error Guarded(Subject subject, Body body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument("jax_ane: " + subject() + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jax_ane: " + subject() + ": " + error.what());
  } catch (...) {
    return ffi::Error::Internal("jax_ane: " + subject() + ": unknown native failure");
  }
}

// Queues the call that `make` returns. XLA's call frame dies with the handler, so the call owns copies of its
// attributes; the buffers' memory lasts until the promise is fulfilled, so that comes last.
template <class Make>
ffi::Future Enqueue(JobQueue& queue, const char* what, std::string_view name, ffi::RemainingArgs args,
                    ffi::RemainingRets rets, Make make) noexcept {
  ffi::Promise promise;
  ffi::Future future(promise);
  const auto title = [&] { return what + std::string(name); };
  const ffi::Error error = Guarded(title, [&] {
    queue.Submit([promise, subject = title(), call = make(), operands = BorrowAll(args),
                  results = BorrowAll(rets), queued = Clock::now()]() mutable {
      const Clock::time_point started = Clock::now();
      const ffi::Error failure = Guarded(
          [&] { return subject + " on (" + Describe(operands) + ")"; },
          [&] {
            Dispatcher::Get().WithRuntime([&](Runtime& runtime) { call(runtime, operands, results); });
          });
      Trace& trace = Dispatcher::Get().stats.trace;
      trace.Add("queued", subject, queued, started);
      trace.Add("call", subject, started, Clock::now());
      // XLA continues its program on whichever thread completes a future. That may take long, or wait in a
      // collective for another call of ours, so it belongs in the continuation.
      return [promise, failure]() mutable {
        failure.success() ? promise.SetAvailable() : promise.SetError(failure);
      };
    });
  });
  if (error.failure()) promise.SetError(error);
  return future;
}

ffi::Future OnStage(ffi::RunId run, ffi::Dictionary attributes, ffi::RemainingArgs args,
                    ffi::RemainingRets rets) {
  return Enqueue(Dispatcher::Get().host_queue, "staging a weight", "", args, rets, [&] {
    // An attribute of another type means that another release compiled the executable, and the error says so.
    const ffi::ErrorOr<std::string_view> staging = attributes.get<std::string_view>("layout");
    return [run, layout = ParseLayout(staging.has_value() ? *staging : "")](
               Runtime& runtime, Arrays in, Arrays out) { StageCall(runtime, run.run_id, layout, in, out); };
  });
}

using Text = ffi::BufferR1<ffi::U8>;

std::string_view View(const Text& text) {
  return {static_cast<const char*>(text.untyped_data()), text.size_bytes()};
}

// An executable holds the attributes of each of its custom calls once, so their address names the call site.
Kernel Copy(std::string_view key, std::string_view name, std::string_view source, std::string_view plan,
            std::string_view forward_mil, std::string_view backward_mil, bool is_checked, bool is_returned) {
  return {std::string(key),
          std::string(name),
          std::string(plan),
          std::string(forward_mil),
          std::string(backward_mil),
          std::string(source),
          reinterpret_cast<uintptr_t>(key.data()),
          is_checked,
          is_returned};
}

// Asks for huge pages under XLA's temporaries, once in each run that is large enough to gain from them.
void PrepareTemporaries(RunId run, ffi::RemainingRets rets) {
  constexpr size_t kLeastResultBytes = 512 << 10;
  static std::atomic<RunId> prepared = 0;
  ffi::ErrorOr<ffi::Result<ffi::AnyBuffer>> first = rets.get<ffi::AnyBuffer>(0);
  if (!first.has_value() || (*first)->size_bytes() < kLeastResultBytes) return;
  if (prepared.exchange(run) != run) ExpectToFillMapping((*first)->untyped_data());
}

ffi::Future OnForward(ffi::RunId run, std::string_view key, std::string_view name, std::string_view source,
                      bool checked, bool returned, Text plan, Text forward_mil, ffi::RemainingArgs args,
                      ffi::RemainingRets rets) {
  PrepareTemporaries(run.run_id, rets);
  return Enqueue(Dispatcher::Get().forward_queue, "forward pass of kernel ", name, args, rets, [&] {
    return
        [run, kernel = Copy(key, name, source, View(plan), View(forward_mil), "", checked, returned)](
            Runtime& runtime, Arrays in, Arrays out) { ForwardCall(runtime, run.run_id, kernel, in, out); };
  });
}

ffi::Future OnBackward(std::string_view key, std::string_view name, std::string_view source, bool checked,
                       bool returned, Text plan, Text forward_mil, Text backward_mil, ffi::RemainingArgs args,
                       ffi::RemainingRets rets) {
  return Enqueue(Dispatcher::Get().backward_queue, "backward pass of kernel ", name, args, rets, [&] {
    return [kernel = Copy(key, name, source, View(plan), View(forward_mil), View(backward_mil), checked,
                          returned)](Runtime& runtime, Arrays in, Arrays out) {
      BackwardCall(runtime, kernel, in, out);
    };
  });
}

ffi::Future OnWeightGrad(bool a_is_km, bool b_is_kn, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  return Enqueue(Dispatcher::Get().host_queue, "weight gradient", "", args, rets, [&] {
    return
        [=](Runtime& runtime, Arrays in, Arrays out) { WeightGradCall(runtime, a_is_km, b_is_kn, in, out); };
  });
}

// It is on the critical path and lasts for a millisecond, so it is not queued.
ffi::Error OnPackedProduct(bool transposed, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  return Guarded([] { return std::string("product with a quantized matrix"); },
                 [&] { PackedProductCall(transposed, BorrowAll(args), BorrowAll(rets)); });
}

ffi::Future OnFilterGrad(ffi::Span<const int64_t> meetings, ffi::RemainingArgs args,
                         ffi::RemainingRets rets) {
  return Enqueue(Dispatcher::Get().host_queue, "weight gradient", "", args, rets, [&] {
    if (meetings.size() != 8) throw std::invalid_argument("expected four numbers for each of two axes");
    const auto axis = [&](size_t i) {
      return Meeting{meetings[i], meetings[i + 1], meetings[i + 2], meetings[i + 3]};
    };
    return [axes = std::array{axis(0), axis(4)}](Runtime& runtime, Arrays in, Arrays out) {
      FilterGradCall(runtime, axes, in, out);
    };
  });
}

// It is too quick to be worth a place in a queue.
ffi::Error OnCheck(std::string_view key, std::string_view name, std::string_view source, bool is_backward,
                   bool has_corners, bool is_narrow, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const auto check = [&](Runtime& runtime) {
    const Subject subject{"function", std::string(key), std::string(name), std::string(source), is_backward};
    const GuardedFunction function{subject, reinterpret_cast<uintptr_t>(key.data()), has_corners, is_narrow};
    FunctionCheckCall(runtime, function, BorrowAll(args), BorrowAll(rets));
  };
  return Guarded([&] { return "checking function " + std::string(name); },
                 [&] { Dispatcher::Get().WithRuntime(check); });
}

// Keeps its operands alive, so that XLA does not order other calls by reusing their buffers.
ffi::Error OnBarrier(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kStage, OnStage,
                       ffi::Ffi::Bind().Ctx<ffi::RunId>().Attrs().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kForward, OnForward,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::RunId>()
                           .Attr<std::string_view>("key")
                           .Attr<std::string_view>("name")
                           .Attr<std::string_view>("source")
                           .Attr<bool>("checked")
                           .Attr<bool>("returned")
                           .Arg<Text>()
                           .Arg<Text>()
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(kBackward, OnBackward,
                       ffi::Ffi::Bind()
                           .Attr<std::string_view>("key")
                           .Attr<std::string_view>("name")
                           .Attr<std::string_view>("source")
                           .Attr<bool>("checked")
                           .Attr<bool>("returned")
                           .Arg<Text>()
                           .Arg<Text>()
                           .Arg<Text>()
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(
    kWeightGrad, OnWeightGrad,
    ffi::Ffi::Bind().Attr<bool>("a_is_km").Attr<bool>("b_is_kn").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(
    kFilterGrad, OnFilterGrad,
    ffi::Ffi::Bind().Attr<ffi::Span<const int64_t>>("meetings").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kCheck, OnCheck,
                       ffi::Ffi::Bind()
                           .Attr<std::string_view>("key")
                           .Attr<std::string_view>("name")
                           .Attr<std::string_view>("source")
                           .Attr<bool>("is_backward")
                           .Attr<bool>("has_corners")
                           .Attr<bool>("is_narrow")
                           .RemainingArgs()
                           .RemainingRets());
XLA_FFI_DEFINE_HANDLER(kPackedProduct, OnPackedProduct,
                       ffi::Ffi::Bind().Attr<bool>("transposed").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kBarrier, OnBarrier, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

std::map<std::string, void*> Handlers() {
  return {{"jax_ane_stage", reinterpret_cast<void*>(kStage)},
          {"jax_ane_forward", reinterpret_cast<void*>(kForward)},
          {"jax_ane_backward", reinterpret_cast<void*>(kBackward)},
          {"jax_ane_weight_grad", reinterpret_cast<void*>(kWeightGrad)},
          {"jax_ane_filter_grad", reinterpret_cast<void*>(kFilterGrad)},
          {"jax_ane_check", reinterpret_cast<void*>(kCheck)},
          {"jax_ane_packed_product", reinterpret_cast<void*>(kPackedProduct)},
          {"jax_ane_barrier", reinterpret_cast<void*>(kBarrier)}};
}

}  // namespace ane
