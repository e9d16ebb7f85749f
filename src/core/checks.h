// Turns the tensors of a public call into views, or refuses the call. Only a refusal builds a string.
//
// A message reads "<op>: <argument> <what came>; expected <what is wanted>".
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/view.h"
#include "headwater/tensor.h"

namespace headwater {

// The shape that an argument must have, and what the manual calls its axes.
struct Shape {
  static constexpr std::int64_t kAny = -1;

  Shape(const char* names, std::initializer_list<std::int64_t> extents);
  static Shape of(const char* names, const Tensor& tensor);

  const char* axes;
  int rank;
  std::array<std::int64_t, kMaxRank> sizes{};
};

// The dtypes that an argument may have.
struct DTypes {
  static constexpr unsigned bit(DType dtype) { return 1U << static_cast<unsigned>(dtype); }
  static constexpr DTypes of(const char* owner, DType dtype) { return {bit(dtype), owner}; }

  unsigned bits = 0;
  const char* like = nullptr;  // the argument that decides it, if one does
};

inline constexpr DTypes kFloat32Only{DTypes::bit(DType::kFloat32)};
inline constexpr DTypes kAnyFloat{kFloat32Only.bits | DTypes::bit(DType::kFloat16) |
                                  DTypes::bit(DType::kBFloat16)};
inline constexpr DTypes kAnyIndex{DTypes::bit(DType::kInt32) | DTypes::bit(DType::kInt64)};

std::string describe_shape(const Tensor& tensor);
std::string describe_number(float value);

class Checker {
 public:
  enum class Purpose : std::uint8_t {
    kRun,
    kSizeQuery,  // which ignores addresses and strides
  };

  // Every tensor must be on the device of the call's first, which is named `leader`.
  Checker(const char* op, Purpose purpose, const char* leader, Device device)
      : op_(op), leader_(leader), device_(device), purpose_(purpose) {}

  Device device() const { return device_; }

  // The view has the tensor's first four axes, and is present even if the tensor is empty.
  View input(const char* name, const Tensor& tensor, const Shape& shape, DTypes dtypes);

  // `replaces` names an input that is the very same view, and may be overwritten.
  View output(const char* name, const MutableTensor& tensor, const Shape& shape, DTypes dtypes,
              std::string_view replaces = {});

  // An output with the shape and dtype of `input`, which is named `owner`.
  View gradient(const char* name, const MutableTensor& tensor, const char* owner, const Tensor& input) {
    return output(name, tensor, Shape::of("its input's shape", input), DTypes::of(owner, input.dtype));
  }

  void input(const char* name, const Buffer& buffer, std::size_t needed) {
    claim(name, buffer, needed, false);
  }
  void output(const char* name, const Buffer& buffer, std::size_t needed) {
    claim(name, buffer, needed, true);
  }

  // The size of an axis that counts heads or channels.
  int extent(const char* name, const Tensor& tensor, int axis, const char* axis_name, int most) const;

  [[noreturn]] void refuse(std::string_view name, std::string_view came, std::string_view wanted) const;

 private:
  // The memory that one argument spans.
  struct Region {
    const char* name;
    std::uintptr_t begin;
    std::uintptr_t end;
    bool dense;
    bool written;
  };
  static constexpr int kMaxRegions = 32;

  View admit(const char* name, const Tensor& tensor, const Shape& shape, DTypes dtypes) const;
  void claim(const char* name, const Tensor& tensor, bool written, std::string_view replaces);
  void claim(const char* name, const Buffer& buffer, std::size_t needed, bool written);
  void claim(const Region& region, std::string_view replaces);
  std::string message(std::string_view name, std::string_view came, std::string_view wanted) const;

  const char* op_;
  const char* leader_;
  Device device_;
  Purpose purpose_;
  int region_count_ = 0;
  std::array<Region, kMaxRegions> regions_;  // NOLINT(*-member-init): filled as arguments are admitted
};

}  // namespace headwater
