// Floating-point arithmetic, conversions, and comparisons of all types.
#pragma once

#include "warp.h"

inline Bits paired(const Bits& low, const Bits& high) {
  return each_lane<u64>([](u64 a, u64 b) { return a | b << 16; }, low, high);
}

// The option is set for a pair of 16-bit numbers.
template <auto FUNCTION, int... SOURCES>
void on_reals(Step& step) {
  const auto result = [&](int element) {
    return encode(each_lane<double>(FUNCTION, step.real(SOURCES, element)...), step.targets[0]);
  };
  step.out(0, step.instruction.option ? paired(result(0), result(1)) : result(0));
}

// A NaN loses, and -0 is less than +0.
inline double minimum(double a, double b) { return a < b || b != b || (a == b && std::signbit(a)) ? a : b; }

// The option is the sum of a Rounding and, for .sat, SATURATES.
enum Rounding { UNROUNDED, NEAREST, TOWARD_ZERO, DOWN, UP, SATURATES = 8 };

inline Reals converted(const Step& step) {
  const int rounding = step.instruction.option % SATURATES;
  Reals values = step.real(0);
  if (rounding) {
    for (double& a : values) {
      a = rounding == NEAREST ? std::rint(a) : rounding == DOWN ? std::floor(a) : rounding == UP ? std::ceil(a) : std::trunc(a);
    }
  }
  if (step.instruction.option & SATURATES) {
    for (double& a : values) a = a > 0 ? std::min(a, 1.0) : 0;
  }
  return values;
}

// It clamps. NaN gives 0, or the top bit for 64-bit types.
inline void real_to_integer(Step& step) {
  const Operand& type = step.targets[0];
  const u64 most = type.type_mask - type.sign_bit, least = -type.sign_bit;
  step.out(0, each_lane<u64>([=](double a) {
    return a != a ? u64(1) << 63 : a >= most ? most : a <= i64(least) ? least : a < 0 ? u64(i64(a)) : u64(a);
  }, converted(step)));
}

// A 64-bit integer must not go to float by way of double, which would round it twice.
template <class Integer>
void integer_to_real(Step& step) {
  const bool is_single = step.targets[0].format == F32;
  const Reals values = each_lane<double>([=](Integer a) { return is_single ? float(a) : double(a); }, step.in(0));
  step.out(0, encode(values, step.targets[0]));
}

// The option has a bit for each relation that counts as true: less, equal, greater and unordered.
// The outcome and the predicate in the third source then index the two-input truth table in the
// fourth. The fifth is the value of true. A second target gets the opposite outcome.
template <class T>
void compare(Step& step) {
  const auto relation = [](T a, T b) { return a < b ? 0 : a == b ? 1 : a > b ? 2 : 3; };
  Bits relations;
  if constexpr (std::is_same_v<T, double>) relations = each_lane<u64>(relation, step.real(0), step.real(1));
  else relations = each_lane<u64>(relation, step.in(0), step.in(1));
  const Bits others = step.in(2);
  const u64 table = step.sources[3].constant, truth = step.sources[4].constant;
  for (int target = 0; target < step.instruction.targets; target++) {
    const u64 accepted = target ? ~step.instruction.option : step.instruction.option;
    step.out(target, each_lane<u64>([=](u64 found, u64 other) {
      return -(table >> (2 * (accepted >> found & 1) + other) & 1) & truth;
    }, relations, others));
  }
}

const Operations FLOAT_OPERATIONS = {
    {"add.f", on_reals<[](double a, double b) { return a + b; }, 0, 1>},
    {"sub.f", on_reals<[](double a, double b) { return a - b; }, 0, 1>},
    {"mul.f", on_reals<[](double a, double b) { return a * b; }, 0, 1>},
    {"div.f", on_reals<[](double a, double b) { return a / b; }, 0, 1>},
    {"fma.f", on_reals<[](double a, double b, double c) { return a * b + c; }, 0, 1, 2>},
    {"min.f", on_reals<[](double a, double b) { return minimum(a, b); }, 0, 1>},
    {"max.f", on_reals<[](double a, double b) { return -minimum(-a, -b); }, 0, 1>},
    {"copysign.f", on_reals<[](double sign, double magnitude) { return std::copysign(magnitude, sign); }, 0, 1>},
    {"neg.f", on_reals<[](double a) { return -a; }, 0>},
    {"abs.f", on_reals<[](double a) { return std::abs(a); }, 0>},
    {"rcp.f", on_reals<[](double a) { return 1 / a; }, 0>},
    {"sqrt.f", on_reals<[](double a) { return std::sqrt(a); }, 0>},
    {"rsqrt.f", on_reals<[](double a) { return 1 / std::sqrt(a); }, 0>},
    {"ex2.f", on_reals<[](double a) { return std::exp2(a); }, 0>},
    {"lg2.f", on_reals<[](double a) { return std::log2(a); }, 0>},
    {"sin.f", on_reals<[](double a) { return std::sin(a); }, 0>},
    {"cos.f", on_reals<[](double a) { return std::cos(a); }, 0>},
    {"tanh.f", on_reals<[](double a) { return std::tanh(a); }, 0>},
    {"cvt.f.f", [](Step& step) { step.out(0, encode(converted(step), step.targets[0])); }},
    {"cvt.pair", [](Step& step) {
       step.out(0, paired(encode(step.real(1), step.targets[0]), encode(step.real(0), step.targets[0])));
     }},
    {"cvt.s.f", real_to_integer},
    {"cvt.u.f", real_to_integer},
    {"cvt.f.s", integer_to_real<i64>},
    {"cvt.f.u", integer_to_real<u64>},
    {"compare.s", compare<i64>},
    {"compare.u", compare<u64>},
    {"compare.f", compare<double>},
};
