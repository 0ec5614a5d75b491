// A self-test. Every instruction set and compiler must give the bits that the tests have compared
// with float64, or its kernels are not used.
#include <vector>

#include "team.h"

namespace native {

// After a change that is meant to alter results, start-up's message gives the new value.
const uint64_t FINGERPRINT = 0xCDE74370F88BFBD3;

namespace {

class Trial {
 public:
  uint64_t hash = 0;

  explicit Trial(const Kernels& kernels) : kernels(kernels) {}

  void products() {
    constexpr int ROWS = 5, INPUTS = 500, OUTPUTS = 20;
    const auto x = bfloat16s(ROWS * INPUTS);
    const auto gain = floats(2 * PANEL);
    // Without these bits, every scale is finite and every magnitude in a grid is below 64.
    const auto words = bits(2 * PANEL * CHUNK, 0xBFBFBFBF);
    const auto grid = bits(2048, 0x3F3F3F3F);
    const int32_t order[ROWS] = {0, 1, 2, 3, 4};
    const Group group = {0, 0, ROWS};
    std::vector<char> scratch(ROWS * 2 * CHUNK * SCRATCH_BYTES);
    const auto run = [&](const Matrix* parts, int count, Activation activation) {
      std::vector<float> out(ROWS * OUTPUTS);
      kernels.product({x.data(), INPUTS, 1, order, &group, 1, parts, count, activation, out.data(),
                       scratch.data()},
                      {});
      absorb(out);
    };
    for (int format = 0; format < kernels.format_count; ++format) {
      const Matrix matrix = {format, OUTPUTS, words.data(), gain.data(), grid.data()};
      run(&matrix, 1, Activation::none);
    }
    const Matrix pair[] = {{0, OUTPUTS, words.data(), nullptr, nullptr},
                           {1, OUTPUTS, words.data(), nullptr, nullptr}};
    run(pair, 2, Activation::gated);
    run(pair, 1, Activation::squared);
  }

  void shuffle() {
    constexpr int ROWS = 19, ROW_BYTES = 100, SPAN_BYTES = 70, WORDS = 2;
    const auto given = bits(ROWS * ROW_BYTES / 4, ~0u), flips = bits(WORDS, ~0u);
    const Move moves[] = {{0, 0, 0, ~0u}, {0, 7, 5, 0xFF00FF}, {1, 16, 31, 0xF0F0F0F0}};
    std::vector<uint32_t> out(2 * 2 * WORDS * PANEL);
    kernels.shuffle({reinterpret_cast<const uint8_t*>(given.data()), ROWS, ROW_BYTES, SPAN_BYTES, 2,
                     WORDS, flips.data(), moves, 3, out.data()},
                    {});
    absorb(out);
  }

  void norm() {
    constexpr int SIZE = 300;
    const auto residual = floats(SIZE), partials = floats(2 * SIZE), scale = floats(SIZE);
    std::vector<float> sum(SIZE), out(SIZE / 2);
    kernels.norm({residual.data(), partials.data(), scale.data(), 1, SIZE, 2, 1e-6f, false,
                  sum.data(), out.data()},
                 {});
    absorb(out);
  }

  void attention() {
    constexpr int WIDTH = 3, GROUP = 3, SIZE = 64, ROTARY = 44, COLUMNS = (2 * GROUP + 2) * SIZE;
    const Heads heads = {1, WIDTH, 1, GROUP, SIZE, 16, 2};
    const auto qkv = floats(WIDTH * COLUMNS), norms = floats(2 * SIZE);
    const auto rotation = floats(WIDTH * ROTARY), sinks = floats(GROUP);
    auto pool = bfloat16s(2 * 2 * PAGE * SIZE);
    std::vector<Bfloat16> queries(16 * SIZE), out(WIDTH * GROUP * SIZE);
    const int32_t places[WIDTH] = {40, 41, 42}, table[] = {1, 0}, start = PAGE + 40;
    kernels.rope({heads, qkv.data(), COLUMNS, true, norms.data(), rotation.data(), ROTARY, 1e-6f,
                  places, queries.data(), pool.data()},
                 {});
    kernels.attention({heads, queries.data(), pool.data(), table, &start, 2, qkv.data(),
                       sinks.data(), COLUMNS, 1, 0, 90, false, out.data()},
                      {});
    absorb(out);
  }

  void recurrence(bool delta) {
    constexpr int WIDTH = 3, HEADS = 2, VALUES = HEADS * 5, KEYS = 37, CHANNELS = 2 * KEYS + VALUES;
    const auto projected = floats(WIDTH * 128), conv = floats(2 * CHANNELS),
               vector = floats(CHANNELS);
    auto histories = floats(CHANNELS), matrices = floats(VALUES * KEYS);
    std::vector<float> scratch(WIDTH * (CHANNELS + VALUES)), out(WIDTH * VALUES);
    const int32_t slot = 0, start = 1, length = 2;
    const float* any = vector.data();
    kernels.recur({delta,
                   false,
                   false,
                   true,
                   HEADS,
                   1,
                   VALUES / HEADS,
                   KEYS,
                   2,
                   1e-6f,
                   1e-6f,
                   1,
                   WIDTH,
                   128,
                   1,
                   projected.data(),
                   conv.data(),
                   any,
                   any,
                   any,
                   any,
                   any,
                   &slot,
                   &start,
                   &length,
                   nullptr,
                   histories.data(),
                   matrices.data(),
                   scratch.data(),
                   out.data()},
                  {});
    absorb(out);
    absorb(matrices);
  }

  void sampling() {
    constexpr int ROWS = 4, SIZE = 90;
    const auto logits = floats(ROWS * SIZE);
    const int32_t integers[] = {1, 2, 3, 4, 0, 5, 6, 7, 8, 9, 1, 1, 1, 1, 0, 0, 0, 0, 0, 50};
    const float numbers[] = {0, 1, 9, 0.5f, 1, 9, 1, 1, 1.5f, 0.3f, 0.8f, 9};
    std::vector<float> scratch(ROWS * 2 * 96);  // It ends up holding every token's score.
    std::vector<int32_t> tokens(ROWS);
    kernels.sample({logits.data(), ROWS, SIZE, integers, numbers, scratch.data(), tokens.data()},
                   {});
    absorb(scratch);
    absorb(tokens);
  }

 private:
  const Kernels& kernels;
  uint64_t state = 1;

  uint32_t random() { return (state = state * 6364136223846793005 + 1442695040888963407) >> 32; }

  std::vector<uint32_t> bits(int count, uint32_t mask) {
    std::vector<uint32_t> made(count);
    for (auto& one : made) one = random() & mask;
    return made;
  }
  std::vector<float> floats(int count) {
    std::vector<float> made(count);
    for (auto& one : made) one = int32_t(random()) * 0x1p-31f;
    return made;
  }
  std::vector<Bfloat16> bfloat16s(int count) {
    std::vector<Bfloat16> made(count);
    for (auto& one : made) one = (random() & 0x81FF) | 0x3E00;
    return made;
  }
  template <class T>
  void absorb(const std::vector<T>& results) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(results.data());
    for (std::size_t i = 0; i < results.size() * sizeof(T); ++i)
      hash = (hash ^ bytes[i]) * 0x100000001B3;
  }
};

}  // namespace

uint64_t fingerprint(const Kernels& kernels) {
  Trial trial(kernels);
  trial.products();
  trial.norm();
  trial.attention();
  trial.recurrence(true);
  trial.recurrence(false);
  trial.sampling();
  trial.shuffle();
  return trial.hash;
}

}  // namespace native
