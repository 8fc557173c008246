// The fusion of a 38×38 map with a smaller one of twice its channels, against a copy of as many bytes.
#include "upsample_concat/upsample_concat.h"

#include <algorithm>

#include "bench.h"

namespace fastdet::bench {
namespace {

struct Map {
  int batch, channels, side;
  bool channels_last;

  size_t size() const { return size_t{1} * batch * channels * side * side; }

  FeatureMap over(void* data) const {
    const int64_t pixels = side * side, step = channels_last ? channels : 1;
    return {data, batch, channels, side, side, channels * pixels, channels_last ? 1 : pixels, side * step, step};
  }
};

// Calls `visit(value in the part, value in the joined map, weight)` for each of the four terms of every joined value.
template <class Visit>
void for_each_term(const FeatureMap& part, const FeatureMap& joined, int first_channel, Visit visit) {
  const auto tap = [&](int output, int which) {
    const float position = std::max((output + 0.5f) * part.width / joined.width - 0.5f, 0.f);
    const int low = static_cast<int>(position);
    return Tap<float>{std::min(low + which, part.width - 1), which ? position - low : 1 - (position - low)};
  };
  for (int64_t plane = 0; plane < part.batch * part.channels; ++plane) {
    const int64_t image = plane / part.channels, channel = plane % part.channels;
    for (int term = 0; term < 4 * joined.pixels(); ++term) {
      const int y = term / 4 / joined.width, x = term / 4 % joined.width;
      const Tap<float> row = tap(y, term % 2), column = tap(x, term / 2 % 2);
      visit(*part.at<float>(image, channel, row.pixel, column.pixel),
            *joined.at<float>(image, first_channel + channel, y, x), row.weight * column.weight);
    }
  }
}

template <class T = float>
void fusion(Bench& bench, bool backward, bool channels_last, int side = 19, int images = 8) {
  const int batch = bench.small ? 1 : images, channels = bench.small ? 64 : 256;
  const Map maps[] = {{batch, channels, 38, channels_last},
                      {batch, 2 * channels, side, channels_last},
                      {batch, 3 * channels, 38, channels_last}};
  std::vector<std::vector<float>> host;
  std::vector<Array<T>> device;
  const auto is_input = [&](int i) { return (i == 2) == backward; };
  for (int i = 0; i < 3; ++i) {
    host.push_back(is_input(i) ? random_values_of<T>(maps[i].size(), i) : std::vector<float>(maps[i].size()));
    device.push_back(is_input(i) ? stored_as<T>(host[i]) : Array<T>(maps[i].size()));
  }

  upsample::Params params{kDtype<T>, {}, maps[2].over(device[2].data()), false, channels_last};
  for (int i = 0; i < 2; ++i) {
    params.parts.push_back({maps[i].over(device[i].data()), i * channels});
    for_each_term(
        maps[i].over(host[i].data()), maps[2].over(host[2].data()), i * channels,
        [&](float& part, float& joined, float weight) { backward ? part += weight* joined : joined += weight * part; });
  }
  bench.ours([&] { backward ? run(upsample::Backward{params}, bench) : run(upsample::Forward{params}, bench); },
             [&] {
               for (int i = 0; i < 3; ++i)
                 expect_close("map " + std::to_string(i), device[i].read(), host[i], 1e-4 + kRounding<T>);
             });
  bench.against_copy(device[0].bytes() + device[1].bytes() + device[2].bytes());
}

}  // namespace

FASTDET_CASE("upsample-forward", kQuarterGpu, fusion(bench, false, true));
FASTDET_CASE("upsample-forward-nchw", kQuarterGpu, fusion(bench, false, false));
FASTDET_CASE("upsample-forward-bf16-batch-1", kQuarterGpu, fusion<BFloat16>(bench, false, true, 19, 1));
FASTDET_CASE("upsample-backward", kQuarterGpu, fusion(bench, true, true));
FASTDET_CASE("upsample-backward-nchw", kQuarterGpu, fusion(bench, true, false));
FASTDET_CASE("upsample-backward-from-10", kQuarterGpu, fusion(bench, true, true, 10));
FASTDET_CASE("upsample-backward-from-10-nchw", kQuarterGpu, fusion(bench, true, false, 10));
FASTDET_CASE("upsample-backward-from-5", kQuarterGpu, fusion(bench, true, true, 5));
FASTDET_CASE("upsample-backward-from-5-nchw", kQuarterGpu, fusion(bench, true, false, 5));
FASTDET_CASE("upsample-backward-from-1", kQuarterGpu, fusion(bench, true, true, 1));
FASTDET_CASE("upsample-backward-from-1-nchw", kQuarterGpu, fusion(bench, true, false, 1));

}  // namespace fastdet::bench
