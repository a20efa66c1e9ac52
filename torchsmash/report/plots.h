// The SVG plots of the HTML report.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace torchsmash {

/// Escapes text for use in an element or a quoted attribute.
std::string escape_html(const std::string& text);

struct PlotPoint {
  size_t series = 0;  ///< Selects the point's number and colour.
  std::string label;
  double x = 0;
  std::optional<double> y;  ///< If it is absent, a vertical line marks `x`.
  double error = 0;
};

/// All values must be finite.
std::string scatter_plot(const std::vector<PlotPoint>& points, const std::string& x_title,
                         const std::string& y_title);

/// Plots the (x, y) points of `curve` as a line with a logarithmic y axis, and highlights `marked`.
std::string curve_plot(const std::vector<std::array<double, 2>>& curve, const PlotPoint& marked,
                       const std::string& x_title, const std::string& y_title);

struct Bar {
  std::string label;
  double value = 0;
};

std::string bar_plot(const std::vector<Bar>& bars, size_t series, const std::string& title);

/// Returns the CSS colour of the model with this index.
std::string_view series_colour(size_t series);

}  // namespace torchsmash
