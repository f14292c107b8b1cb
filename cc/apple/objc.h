// Objective-C and the little of Foundation that we need, from plain C++. Failures are std::runtime_error.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ane::apple {

struct Object;
struct SelectorName;
using Id = Object*;  // Classes are objects too.
using Selector = SelectorName*;
using Bool = signed char;  // One byte under each of BOOL's spellings.
inline constexpr Id kNil = nullptr;

class ObjC {
 public:
  struct Releaser {
    const ObjC* objc = nullptr;
    void operator()(Id object) const noexcept;
  };
  // Keeps an object beyond the pool in which it was made. It must not outlive this ObjC.
  using Ref = std::unique_ptr<Object, Releaser>;

  explicit ObjC(const std::string& root);
  ObjC(const ObjC&) = delete;
  ObjC& operator=(const ObjC&) = delete;

  // Runs `body` in an autorelease pool, and turns an Objective-C exception into a C++ one. Every message is
  // sent from inside such a body, and an Id that is not retained dies with it.
  template <class Body>
  auto Run(Body&& body) const {
    Scope scope(*this);
    try {
      return body();
    } catch (const std::exception&) {
      throw;
    } catch (...) {
      // Reported once this block has ended: GNU's runtime aborts on an exception raised inside it.
    }
    throw std::runtime_error(scope.DescribeException());
  }

  // The argument types must be the method's own: on arm64, `objc_msgSend` cannot be called as a variadic.
  template <class Result = Id, class... Arguments>
  Result Send(Id receiver, Selector selector, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Id, Selector, Arguments...)>(msg_send_)(receiver, selector,
                                                                               arguments...);
  }
  template <class Result = Id, class... Arguments>
  Result Send(Id receiver, const char* selector, Arguments... arguments) const {
    return Send<Result>(receiver, register_selector_(selector), arguments...);
  }

  Id Class(const char* name) const;
  // `name` starts with '+' or '-'. Throws unless the method exists with the type encoding `expected`.
  Selector CheckedSelector(const char* class_name, const char* name, const std::string& expected) const;
  Ref Retain(Id object) const { return Ref(retain_(object), Releaser{this}); }

  Id String(std::string_view text) const;
  Id Data(std::string_view bytes) const;
  Id Number(int64_t value) const;
  Id Array(std::span<const Id> items) const;
  Id Dictionary(std::initializer_list<std::pair<std::string_view, Id>> entries) const;

  // These read objects of which we cannot be sure. Nil, or one of another class, counts as empty or absent.
  std::string Text(Id object) const;
  int64_t Integer(Id number, int64_t absent) const;
  std::vector<Id> Items(Id array) const;
  Id Lookup(Id dictionary, std::string_view key) const;
  // Domain, code and text of an NSError and of those beneath it.
  std::string DescribeError(Id error) const;

  std::string TemporaryDirectory() const { return Text(temporary_directory_()); }

 private:
  // One autorelease pool, and the last exception raised on this thread while it is the innermost.
  class Scope {
   public:
    explicit Scope(const ObjC& objc);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    static Id NoteException(Id exception);
    std::string DescribeException() const;

   private:
    static thread_local Scope* innermost_;

    const ObjC& objc_;
    Scope* outer_;
    void* pool_;
    Id exception_ = kNil;
  };

  bool IsA(Id object, const char* class_name) const;

  void (*msg_send_)();
  Id (*get_class_)(const char*);
  Selector (*register_selector_)(const char*);
  void* (*get_class_method_)(Id, Selector);
  void* (*get_instance_method_)(Id, Selector);
  const char* (*get_type_encoding_)(void*);
  Id (*retain_)(Id);
  void (*release_)(Id);
  void* (*push_pool_)();
  void (*pop_pool_)(void*);
  Id (*temporary_directory_)();
};

// How the runtime spells a type in a method's signature, without offsets, qualifiers or a struct's fields.
template <class T>
inline constexpr std::nullptr_t kEncoding = nullptr;
template <>
inline constexpr const char* kEncoding<void> = "v";
template <>
inline constexpr const char* kEncoding<Bool> = "B";
template <>
inline constexpr const char* kEncoding<unsigned> = "I";
template <>
inline constexpr const char* kEncoding<Id> = "@";
template <>
inline constexpr const char* kEncoding<Id*> = "^@";

// A private method, which any macOS release may change. The one C++ signature gives both the cast through
// which it is called and the encoding that the system must confirm, so the two cannot drift apart.
template <class Signature>
class Method;

template <class Result, class... Arguments>
class Method<Result(Arguments...)> {
 public:
  Method(const ObjC& objc, const char* class_name, const char* name)
      : objc_(objc),
        class_(objc.Class(class_name)),
        selector_(objc.CheckedSelector(
            class_name, name, ((std::string(kEncoding<Result>) + "@:") + ... + kEncoding<Arguments>))) {}

  Result OnClass(Arguments... arguments) const { return On(class_, arguments...); }
  Result On(Id receiver, Arguments... arguments) const {
    return objc_.Send<Result>(receiver, selector_, arguments...);
  }

 private:
  const ObjC& objc_;
  Id class_;
  Selector selector_;
};

}  // namespace ane::apple
