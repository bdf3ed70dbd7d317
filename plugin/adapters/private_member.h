// LibTorch keeps some state private, with no accessor. The language lets an explicit instantiation
// name such a member, so a renamed one fails the build.
#pragma once

namespace torchcairn {

// Declares pointer_to() for `Tag`, which derives from it.
template <typename Tag, typename Pointer>
struct MemberTag {  // NOLINT(*-crtp-*): `Tag` only tells one from another.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
  friend Pointer pointer_to(MemberTag /*tag*/);
#pragma GCC diagnostic pop
  using Base = MemberTag;
};

// Instantiating this template defines pointer_to().
template <typename Tag, auto kPointer>
struct MemberAccess {
  friend decltype(kPointer) pointer_to(typename Tag::Base /*tag*/) { return kPointer; }
};

}  // namespace torchcairn
