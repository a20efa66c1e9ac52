#include "torchsmash/report/plots.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

constexpr double kWidth = 520;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 16;
constexpr double kTop = 34;
constexpr double kTall = 270;
constexpr double kTallBottom = kTall - 42;

/// Chooses round tick values that cover a range, and maps that range to SVG coordinates.
struct Axis {
  Axis(double least, double most, double first_place, double last_place, int ticks)
      : from(first_place), to(last_place) {
    if (most - least <= 1e-9 * std::max(std::abs(least), std::abs(most)))
      most = least + (least == 0 ? 1 : std::abs(least) / 10);
    const double rough = (most - least) / ticks;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first = std::llround(std::floor(least / step));
    last = std::max(first + 1, static_cast<int64_t>(std::ceil(most / step)));
  }

  double value(int64_t tick) const { return static_cast<double>(tick) * step; }
  double place(double at) const {
    return std::lerp(from, to, (at - value(first)) / (value(last) - value(first)));
  }

  double from;
  double to;
  double step;
  int64_t first;
  int64_t last;
};

std::string text_at(double x, double y, std::string_view style, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" class="{}">{}</text>)", x, y, style,
                     escape_html(text));
}

/// Opens the SVG element, and draws its title and the grid lines of the y axis.
std::string start_plot(double height, const std::string& title, const Axis& y,
                       bool is_logarithmic = false) {
  std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", kWidth,
                                height, escape_html(title));
  svg += text_at(0, 14, "title", title);
  for (int64_t tick = y.first; tick <= y.last; ++tick) {
    const double place = y.place(y.value(tick));
    svg += fmt::format(R"(<path d="M{} {:.1f}H{}" class="grid"/>)", kLeft, place, kRight);
    svg += text_at(kLeft - 8, place + 4, "end",
                   is_logarithmic ? fmt::format("{:.2g}", std::pow(10, y.value(tick)))
                                  : fmt::format("{:.6g}", y.value(tick)));
  }
  return svg;
}

std::string x_axis(const Axis& x, const std::string& title) {
  std::string svg = text_at((kLeft + kRight) / 2, kTall - 4, "middle", title);
  for (int64_t tick = x.first; tick <= x.last; ++tick)
    svg += text_at(x.place(x.value(tick)), kTallBottom + 20, "middle",
                   fmt::format("{:.6g}", x.value(tick)));
  return svg;
}

std::string mark(const PlotPoint& point, const Axis& x, const Axis& y) {
  const double px = x.place(point.x);
  const std::string group = fmt::format(R"(<g stroke="{0}" fill="{0}"><title>{1}</title>)",
                                        series_colour(point.series), escape_html(point.label));
  if (!point.y) {
    return fmt::format(
        R"({}<path d="M{:.1f} {}V{}" stroke-dasharray="4 4"/>{}</g>)", group, px, y.to, y.from,
        text_at(px - 6, y.to + 14, "end", fmt::format("size of model {}", point.series + 1)));
  }
  const double py = y.place(*point.y);
  return fmt::format(
      R"({}<path d="M{:.1f} {:.1f}h8m-4 0V{:.1f}m-4 0h8"/><circle cx="{:.1f}" cy="{:.1f}" r="8"/>{}</g>)",
      group, px - 4, y.place(*point.y - point.error), y.place(*point.y + point.error), px, py,
      text_at(px, py + 4, "number", std::to_string(point.series + 1)));
}

}  // namespace

std::string escape_html(const std::string& text) {
  std::string escaped;
  for (const char c : valid_utf8(text)) {
    if (std::string_view("&<>\"'").find(c) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    } else {
      escaped += c >= 0 && c < ' ' ? '?' : c;
    }
  }
  return escaped;
}

std::string_view series_colour(size_t series) {
  static constexpr std::array kColours = {"#5b6472", "#0072b2", "#d55e00",
                                          "#00875f", "#b5589a", "#a87400"};
  return kColours.at(series == 0 ? 0 : 1 + (series - 1) % (kColours.size() - 1));
}

std::string scatter_plot(const std::vector<PlotPoint>& points, const std::string& x_title,
                         const std::string& y_title) {
  double widest = 0;
  std::vector<double> ends;
  for (const PlotPoint& point : points) {
    widest = std::max(widest, point.x);
    if (point.y) ends.insert(ends.end(), {*point.y - point.error, *point.y + point.error});
  }
  if (ends.empty()) return {};
  const auto [least, most] = std::ranges::minmax(ends);
  const Axis x(0, widest, kLeft, kRight, 6);
  const Axis y(least, most, kTallBottom, kTop, 5);
  std::string svg = start_plot(kTall, y_title, y) + x_axis(x, x_title);
  for (const PlotPoint& point : points) svg += mark(point, x, y);
  return svg + "</svg>\n";
}

std::string curve_plot(const std::vector<std::array<double, 2>>& curve, const PlotPoint& marked,
                       const std::string& x_title, const std::string& y_title) {
  const auto height = [](double value) { return std::log10(std::max(value, 1e-9)); };
  PlotPoint own = marked;
  own.y = height(*marked.y);
  std::vector<double> heights = {*own.y};
  double widest = own.x;
  for (const auto& [size, loss] : curve) {
    heights.push_back(height(loss));
    widest = std::max(widest, size);
  }
  const auto [least, most] = std::ranges::minmax(heights);
  const Axis x(0, widest, kLeft, kRight, 6);
  const Axis y(std::floor(least), std::floor(most) + 1, kTallBottom, kTop,
               static_cast<int>(std::floor(most) + 1 - std::floor(least)));
  std::string points;
  for (const auto& [size, loss] : curve)
    points += fmt::format("{:.1f},{:.1f} ", x.place(size), y.place(height(loss)));
  return fmt::format(
      R"({}{}<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>{}</svg>)",
      start_plot(kTall, y_title, y, true), x_axis(x, x_title), points, series_colour(own.series),
      mark(own, x, y));
}

std::string bar_plot(const std::vector<Bar>& bars, size_t series, const std::string& title) {
  constexpr double kHeight = 130;
  constexpr double kBottom = kHeight - 8;
  if (bars.empty()) return {};
  const Axis y(0, std::ranges::max(bars, {}, &Bar::value).value, kBottom, kTop, 3);
  const double pitch = (kRight - kLeft) / static_cast<double>(bars.size());
  std::string svg = start_plot(kHeight, title, y);
  for (size_t i = 0; i < bars.size(); ++i) {
    const double top = y.place(bars[i].value);
    svg += fmt::format(
        R"(<rect x="{:.2f}" y="{:.1f}" width="{:.2f}" height="{:.1f}" fill="{}"><title>{}: {:.3g}</title></rect>)",
        kLeft + pitch * (static_cast<double>(i) + 0.1), top, 0.8 * pitch, kBottom - top,
        series_colour(series), escape_html(bars[i].label), bars[i].value);
  }
  return svg + "</svg>\n";
}

}  // namespace torchsmash
