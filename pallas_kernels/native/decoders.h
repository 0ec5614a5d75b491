// A decoder for each layout of formats/layouts.py, as formats/lanes.py arranges its fields.
//
// A lane is an output, and a block is 32 of its inputs. `step` gives the part of a block that one
// multiply-add takes. Within a group of inputs, a weight is code * factor + offset.
#pragma once

#include "simd.h"

namespace native {
namespace {

constexpr int BLOCK = 32;

// What the inputs become. Its value is the steps in a block.
enum Kind { BYTES = 8, SHORTS = 16, FLOATS = 32 };

// One vector's lanes of a span.
struct Span {
  const uint32_t *words, *grid;
  INLINE Words operator[](unsigned word) const { return load<Words>(words + word * PANEL); }
};

struct Scale {
  Floats factor, offset;
};

constexpr int low_bits(int bits) {
  return bits >= 16 ? 16 : bits >= 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1;
}

// COUNT values that start at bit AT. Bits beyond a power of two follow all the values' low bits.
template <int AT, int BITS, int COUNT>
struct Field {
  static constexpr int END = AT + BITS * COUNT, LOW = low_bits(BITS);

  template <unsigned UP = 0>
  static INLINE Words at(Span span, unsigned index) {
    const unsigned bit = AT + index * LOW, down = bit % 32;
    const Words word = span[bit / 32];
    const Words moved =
        __builtin_constant_p(down) && down >= UP ? word >> (down - UP) : word >> down << UP;
    const Words low = moved & ((1u << LOW) - 1) << UP;
    if constexpr (LOW == BITS)
      return low;
    else
      return low | Field<AT + LOW * COUNT, BITS - LOW, COUNT>::template at<LOW>(span, index);
  }
  static INLINE Floats half(Span span, unsigned index) {
    const unsigned bit = AT + index * 16;
    return halves(span[bit / 32] >> bit % 32);
  }
};

// The same for a value an input. A word's four bytes hold four neighbouring inputs.
template <int AT, int BITS, int COUNT>
struct Codes {
  static constexpr int END = AT + BITS * COUNT, LOW = low_bits(BITS);

  template <int UP = 0>
  static INLINE Words four(Span span, unsigned block, int index) {
    const Words word = span[AT / 32 + block * LOW + index * LOW / 8];
    const int down = index * LOW % 8 - UP;
    const Words low = (down < 0 ? word << -down : word >> down) & ((1u << LOW) - 1) * 0x01010101
                                                                      << UP;
    if constexpr (LOW == BITS)
      return low;
    else
      return low |
             Codes<AT + LOW * COUNT, BITS - LOW, COUNT>::template four<LOW>(span, block, index);
  }
};

// Codes above 127 would overflow a product of bytes, so they meet 16-bit inputs. On AVX2 that
// costs no more than correcting for their signs would.
template <int SPAN_, int GROUP_, int LARGEST_>
struct Integers {
  static constexpr int SPAN = SPAN_, GROUP = GROUP_, LARGEST = LARGEST_, GRID_WORDS = 0;
  // Blocks in one turn of a loop. More make the shifts constant, and take longer to compile.
  static constexpr int UNROLL = 1;
  static constexpr Kind KIND = LARGEST < 128 ? BYTES : SHORTS;

  // Of four codes, 16-bit steps take the first and third, and then the others.
  static INLINE Words part(Words four, int step) {
    if (KIND == BYTES) return four;
    return step % 2 ? (Words)((Shorts)four >> 8) : four & 0x00FF00FF;
  }
  static INLINE Scale around(float zero, Floats factor) { return {factor, factor * -zero}; }
};

template <int BITS, int SPAN, int GROUP>
struct Even : Integers<SPAN, GROUP, (1 << BITS) - 1> {
  using Own = Codes<0, BITS, SPAN>;
  static constexpr int ZERO = 1 << (BITS - 1);

  static INLINE Words step(Span span, unsigned block, int index) {
    return Even::part(Own::four(span, block, index * BYTES / Even::KIND), index);
  }
};

template <int BITS>
struct Centred : Even<BITS, 64, 32> {
  using D = Field<Centred::Own::END, 16, 2>;
  static constexpr int END = D::END, UNROLL = 2;

  static INLINE Scale scale(Span span, unsigned group) {
    return Centred::around(Centred::ZERO, D::half(span, group));
  }
};

template <int BITS>
struct Shifted : Even<BITS, 32, 32> {
  using DAndMin = Field<Shifted::Own::END, 16, 2>;
  static constexpr int END = DAndMin::END;

  static INLINE Scale scale(Span span, unsigned) {
    return {DAndMin::half(span, 0), DAndMin::half(span, 1)};
  }
};

struct ZeroPoints : Even<8, 128, 32> {
  using D = Field<Own::END, 16, 4>;
  using Zeros = Field<D::END, 8, 4>;
  static constexpr int END = Zeros::END;

  static INLINE Scale scale(Span span, unsigned group) {
    const Floats factor = D::half(span, group);
    return {factor, factor * -number(Zeros::at(span, group))};
  }
};

template <int BITS, int GROUP, int SCALE_BITS>
struct TwoLevel : Even<BITS, 256, GROUP> {
  using Scales = Field<TwoLevel::Own::END, SCALE_BITS, 2 * 256 / GROUP>;
  using DAndMin = Field<Scales::END, 16, 2>;
  static constexpr int END = DAndMin::END, UNROLL = BITS > 2 ? 8 : 2;

  static INLINE Scale scale(Span span, unsigned group) {
    return {number(Scales::at(span, 2 * group)) * DAndMin::half(span, 0),
            number(Scales::at(span, 2 * group + 1)) * -DAndMin::half(span, 1)};
  }
};

template <int BITS, int SCALE_BITS>
struct SignedScales : Even<BITS, 256, 16> {
  using Scales = Field<SignedScales::Own::END, SCALE_BITS, 16>;
  using D = Field<Scales::END, 16, 1>;
  static constexpr int END = D::END, UNROLL = 2;

  static INLINE Scale scale(Span span, unsigned group) {
    const Floats own = number(Scales::at(span, group) - (1 << (SCALE_BITS - 1)));
    return SignedScales::around(SignedScales::ZERO, own * D::half(span, 0));
  }
};

template <int BITS>
struct BlockFloat : Even<BITS, 64, 16> {
  using Exponents = Field<BlockFloat::Own::END, 8, 4>;
  static constexpr int END = Exponents::END;

  static INLINE Scale scale(Span span, unsigned group) {
    const Floats power = (Floats)(Exponents::at(span, group) << 23);
    return BlockFloat::around(BlockFloat::ZERO, power * (2.0f / BlockFloat::ZERO));
  }
};

// What sixteen codes stand for: IQ4's levels plus 128, and twice E2M1's values plus 12.
constexpr uint8_t IQ4[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t E2M1[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <const uint8_t* LEVELS, int LARGEST, int SPAN, int GROUP>
struct Uneven : Integers<SPAN, GROUP, LARGEST> {
  using Own = Codes<0, 4, SPAN>;

  static INLINE Words step(Span span, unsigned block, int index) {
    const Words codes = Own::four(span, block, index * BYTES / Uneven::KIND);
    return Uneven::part(look_up(LEVELS, codes), index);
  }
};

struct Iq4Nl : Uneven<IQ4, 241, 64, 32> {
  using D = Field<Own::END, 16, 2>;
  static constexpr int END = D::END;

  static INLINE Scale scale(Span span, unsigned group) { return around(128, D::half(span, group)); }
};

struct Iq4Xs : Uneven<IQ4, 241, 256, 32> {
  using Scales = Field<Own::END, 8, 8>;
  using D = Field<Scales::END, 16, 1>;
  static constexpr int END = D::END;

  static INLINE Scale scale(Span span, unsigned group) {
    return around(128, number(Scales::at(span, group) - 32) * D::half(span, 0));
  }
};

struct Nvfp4 : Uneven<E2M1, 24, 64, 16> {
  using Scales = Field<Own::END, 8, 4>;
  static constexpr int END = Scales::END;

  static INLINE Scale scale(Span span, unsigned group) {
    return around(12, halves(Scales::at(span, group) << 7) * 128.0f);  // As in `Fp8`, and halved.
  }
};

struct Mxfp4 : Uneven<E2M1, 24, 128, 32> {
  using Exponents = Field<Own::END, 8, 4>;
  static constexpr int END = Exponents::END;

  static INLINE Scale scale(Span span, unsigned group) {
    return around(12, (Floats)(Exponents::at(span, group) << 23) * 0.5f);
  }
};

// An entry of the grid gives WIDTH magnitudes below 64. Its number has BITS bits in one field, and
// HIGH_BITS in another. A scale s stands for (2 s + 1) / DIVISOR.
template <int WIDTH, int BITS, int HIGH_BITS, int GROUP, int DIVISOR>
struct Gridded : Integers<256, GROUP, 127> {
  using Entries = Field<0, BITS, 256 / WIDTH>;
  using Signs = Codes<Entries::END, 1, 256>;
  using Scales = Field<Signs::END, 4, 256 / GROUP>;
  using High = Field<Scales::END, HIGH_BITS, 256 / WIDTH>;
  using D = Field<High::END, 16, 1>;
  static constexpr int END = D::END, GRID_WORDS = WIDTH / 4 << (BITS + HIGH_BITS);

  static INLINE Words step(Span span, unsigned block, int index) {
    const unsigned place = block * (BLOCK / WIDTH) + 4 * index / WIDTH;
    Words entry = Entries::at(span, place);
    if constexpr (HIGH_BITS > 0) entry |= High::at(span, place) << 8;
    const Words sizes = gather(span.grid + index % (WIDTH / 4), entry * (WIDTH / 4));
    const Words signs = Signs::four(span, block, index), negative = sizes & ((signs << 8) - signs);
    return 0x40404040 + sizes - 2 * negative;
  }
  static INLINE Scale scale(Span span, unsigned group) {
    const Floats own = number(2 * Scales::at(span, group) + 1) * (1.0f / DIVISOR);
    return Gridded::around(64, own * D::half(span, 0));
  }
};

struct Floating {
  static constexpr int SPAN = 32, GROUP = 32, LARGEST = 1, GRID_WORDS = 0, UNROLL = 1;
  static constexpr Kind KIND = FLOATS;
};

struct Bf16 : Floating {
  static constexpr int END = 16 * SPAN;

  static INLINE Words step(Span span, unsigned, int index) {
    return (Words)(index % 2 ? odds(span[index / 2]) : evens(span[index / 2]));
  }
  static INLINE Scale scale(Span, unsigned) { return {all(1), Floats{}}; }
};

// With a zero after its sign, an E4M3 is the float16 of a 256th of its value.
struct Fp8 : Floating {
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  static constexpr int END = 8 * SPAN;

  static INLINE Words step(Span span, unsigned, int index) {
    const Signed on_top = (Signed)span[index / 4] << (index % 2 ? 0 : 8);
    return (Words)halves(((Words)(on_top >> 1) & 0xBF80BF80) >> (index & 2) * 8);
  }
  static INLINE Scale scale(Span, unsigned) { return {all(256), Floats{}}; }
};

struct Fp8Block : Fp8 {
  static constexpr int END = Fp8::END + 32;

  static INLINE Scale scale(Span span, unsigned) {
    const Words both = span[Fp8::END / 32];  // The rounded scale, and then its residue.
    return {(Floats)((both << 16) + (both >> 16) - 0x8000) * 256.0f, Floats{}};
  }
};

#define EACH_FORMAT(F)                  \
  F("bfloat16", Bf16)                   \
  F("q4_0", Centred<4>)                 \
  F("q5_0", Centred<5>)                 \
  F("q8_0", Centred<8>)                 \
  F("q4_1", Shifted<4>)                 \
  F("q5_1", Shifted<5>)                 \
  F("q8_z", ZeroPoints)                 \
  F("q2_k", TwoLevel<2, 16, 4>)         \
  F("q4_k", TwoLevel<4, 32, 6>)         \
  F("q5_k", TwoLevel<5, 32, 6>)         \
  F("q3_k", SignedScales<3, 6>)         \
  F("q6_k", SignedScales<6, 8>)         \
  F("bfp4", BlockFloat<4>)              \
  F("bfp8", BlockFloat<8>)              \
  F("iq2_xxs", Gridded<8, 8, 0, 32, 8>) \
  F("iq2_xs", Gridded<8, 8, 1, 16, 8>)  \
  F("iq2_s", Gridded<8, 8, 2, 16, 8>)   \
  F("iq3_xxs", Gridded<4, 8, 0, 32, 4>) \
  F("iq3_s", Gridded<4, 9, 0, 32, 1>)   \
  F("iq4_nl", Iq4Nl)                    \
  F("iq4_xs", Iq4Xs)                    \
  F("nvfp4", Nvfp4)                     \
  F("mxfp4", Mxfp4)                     \
  F("fp8", Fp8)                         \
  F("fp8_block", Fp8Block)

}  // namespace
}  // namespace native
