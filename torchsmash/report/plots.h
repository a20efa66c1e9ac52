// The pictures of the HTML page, as SVG.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace torchsmash {

/// As text of an element, or of a quoted attribute.
std::string escape_html(const std::string& text);

struct PlotPoint {
  size_t series = 0;  ///< Gives its number and colour.
  std::string label;
  double x = 0;
  std::optional<double> y;  ///< Without one, a line marks `x`.
  double error = 0;
};

/// Values must be finite.
std::string scatter_plot(const std::vector<PlotPoint>& points, const std::string& x_title,
                         const std::string& y_title);

/// A line through `curve` on a logarithmic upright axis, with `marked` on it. Both are (x, y).
std::string curve_plot(const std::vector<std::array<double, 2>>& curve, const PlotPoint& marked,
                       const std::string& x_title, const std::string& y_title);

struct Bar {
  std::string label;
  double value = 0;
};

std::string bar_plot(const std::vector<Bar>& bars, size_t series, const std::string& title);

/// A CSS colour for each model.
std::string_view series_colour(size_t series);

}  // namespace torchsmash
