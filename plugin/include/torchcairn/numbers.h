// Containers of numbers, which are stored as a tensor when they are long.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <list>
#include <ranges>

#include "torchcairn/dtype.h"
#include "torchcairn/fitting.h"

namespace torchcairn::detail {

// Fewer numbers than this take less room as values than as a tensor.
constexpr int64_t kShortestTensor = 16;
// A list of fewer than this stays a value, unless the state has very many such lists.
constexpr int64_t kLongList = 4096;

// The memory is read during a save, and filled by a restore if the shape is the same.
TORCHCAIRN_API State numbers(DType dtype, const Shape& shape, void* data,
                             std::shared_ptr<void> owner);
// Of a saved tensor. Throws MismatchError unless it has `rank` axes, and `dtype` can take its own.
TORCHCAIRN_API Shape shape_of_numbers(const State& saved, DType dtype, size_t rank);
// The elements of `saved` as `dtype`, in row-major order.
TORCHCAIRN_API std::shared_ptr<const void> numbers_in(const State& saved, DType dtype);
[[noreturn]] TORCHCAIRN_API void refuse_length(size_t saved, size_t live);

template <typename T>
concept Number = (std::is_arithmetic_v<T> || (std::is_enum_v<T> && IsMarked<T, ForVariables>)) &&
                 sizeof(T) <= sizeof(int64_t);

template <Number T>
constexpr DType dtype_for() {
  using enum DType;
  if constexpr (std::is_enum_v<T>) {
    return dtype_for<std::underlying_type_t<T>>();
  } else if constexpr (std::same_as<T, bool>) {
    return kBool;
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == sizeof(float) ? kFloat32 : kFloat64;
  } else {
    constexpr auto kBySize = std::is_signed_v<T> ? std::array{kInt8, kInt16, kInt32, kInt64}
                                                 : std::array{kUInt8, kUInt16, kUInt32, kUInt64};
    return kBySize[std::countr_zero(sizeof(T))];
  }
}

template <typename T>
constexpr bool kIsSequence = std::is_bounded_array_v<T>;
template <typename T, size_t kSize>
constexpr bool kIsSequence<std::array<T, kSize>> = true;
template <typename... Arguments>
constexpr bool kIsSequence<std::vector<Arguments...>> = true;
template <typename... Arguments>
constexpr bool kIsSequence<std::deque<Arguments...>> = true;
template <typename... Arguments>
constexpr bool kIsSequence<std::list<Arguments...>> = true;

template <typename T>
concept Resizable = requires(T& sequence) { sequence.pop_back(); };

// A number, or sequences of sequences of them.
template <typename T>
struct Grid {
  static constexpr bool kIsGrid = Number<T>;
  static constexpr bool kIsInline = true;  // Whether the object itself is its numbers.
  static constexpr size_t kRank = 0;
  using Element = T;
};

template <typename T>
  requires kIsSequence<T>
struct Grid<T> {
  using Row = std::ranges::range_value_t<T>;
  using Element = Grid<Row>::Element;
  static constexpr bool kIsGrid = Grid<Row>::kIsGrid;
  static constexpr bool kIsInline = !Resizable<T> && Grid<Row>::kIsInline;
  static constexpr bool kIsContiguous = std::ranges::contiguous_range<T> && Grid<Row>::kIsInline;
  static constexpr size_t kRank = Grid<Row>::kRank + 1;

  // Fills in the axes from `axis` on, or says that the rows differ in length.
  static bool measure(const T& grid, Shape& shape, size_t axis = 0) {
    if (shape.size() == axis) shape.push_back(std::ssize(grid));
    if (shape[axis] != std::ssize(grid) || std::ranges::empty(grid)) return false;
    if constexpr (kRank > 1) {
      for (const Row& row : grid) {
        if (!Grid<Row>::measure(row, shape, axis + 1)) return false;
      }
    }
    return true;
  }

  // Nothing unless it is worth a tensor.
  static std::optional<Shape> shape_of(const T& grid) {
    Shape shape;
    return measure(grid, shape) && count(shape) >= kShortestTensor ? std::optional(shape)
                                                                   : std::nullopt;
  }

  static int64_t count(const Shape& shape) {
    int64_t product = 1;
    for (const int64_t length : shape) product *= length;
    return product;
  }

  static Element* flatten(const T& grid, Element* out) {
    if constexpr (kRank == 1) {
      return std::ranges::copy(grid, out).out;
    } else {
      for (const Row& row : grid) out = Grid<Row>::flatten(row, out);
      return out;
    }
  }

  static State state(T& grid, const Shape& shape) {
    if constexpr (kIsContiguous) {
      return numbers(dtype_for<Element>(), shape, std::ranges::data(grid), nullptr);
    } else {
      const auto flat = std::make_shared_for_overwrite<Element[]>(count(shape));
      flatten(grid, flat.get());
      return numbers(dtype_for<Element>(), shape, flat.get(), flat);
    }
  }

  static void check(const int64_t* shape) {
    if constexpr (!Resizable<T>) {
      constexpr size_t kLength = sizeof(T) / sizeof(Row);
      if (std::cmp_not_equal(*shape, kLength)) refuse_length(*shape, kLength);
    }
    if constexpr (kRank > 1) Grid<Row>::check(shape + 1);
  }

  static const Element* fill(T& grid, const int64_t* shape, const Element* in) {
    if constexpr (kRank > 1) {
      if constexpr (Resizable<T>) grid.resize(*shape);
      for (Row& row : grid) in = Grid<Row>::fill(row, shape + 1, in);
      return in;
    } else if constexpr (Resizable<T>) {
      grid.assign(in, in + *shape);
    } else {
      std::copy_n(in, *shape, std::ranges::begin(grid));
    }
    return in + *shape;
  }

  static Assignment accept(T& grid, const State& saved) {
    const Shape shape = shape_of_numbers(saved, dtype_for<Element>(), kRank);
    check(shape.data());
    return [&grid, saved, shape] {
      const std::shared_ptr<const void> flat = numbers_in(saved, dtype_for<Element>());
      if constexpr (kIsContiguous) {
        if (count(shape) > 0 && flat.get() == std::ranges::data(grid)) return;  // Filled in place.
      }
      fill(grid, shape.data(), static_cast<const Element*>(flat.get()));
    };
  }
};

template <Plain T>
bool has_numbers(const T& plain) {
  if constexpr (kIsSequence<T>) {
    if constexpr (Grid<T>::kIsGrid) {
      if (Grid<T>::shape_of(plain)) return true;
    }
    return std::ranges::any_of(plain, has_numbers<typename T::value_type>);
  } else if constexpr (requires { plain.has_value(); }) {
    return plain && has_numbers(*plain);
  } else if constexpr (requires { typename T::mapped_type; }) {
    return std::ranges::any_of(std::views::values(plain), has_numbers<typename T::mapped_type>);
  }
  return false;
}

// Whether plain items are stored as one value, and not each by itself.
template <Plain Item>
bool make_one_value(const auto& items) {
  PlainSize size;
  for (const Item& item : items) size.add(item);
  return size.fields + (size.bytes / sizeof(double)) < kLongList ||
         std::ranges::none_of(items, has_numbers<Item>);
}

}  // namespace torchcairn::detail
