#include "base/thread.h"

#include <memory>
#include <system_error>
#include <utility>

namespace ane {
namespace {

using Body = std::function<void()>;

void* RunBody(void* argument) noexcept {
  const std::unique_ptr<Body> body(static_cast<Body*>(argument));
  (*body)();
  return nullptr;
}

void CheckStarted(int status) {
  if (status != 0) throw std::system_error(status, std::generic_category(), "cannot start a thread");
}

}  // namespace

pthread_t StartThread(Body body) {
  auto owned = std::make_unique<Body>(std::move(body));
  pthread_attr_t attributes;
  CheckStarted(pthread_attr_init(&attributes));
  pthread_t thread{};
  int status = pthread_attr_setstacksize(&attributes, kStackBytes);
  if (status == 0) status = pthread_create(&thread, &attributes, RunBody, owned.get());
  pthread_attr_destroy(&attributes);
  CheckStarted(status);
  owned.release();  // The thread has it now.
  return thread;
}

}  // namespace ane
