#include "kernels/cpu/panels.h"

#include <hwy/base.h>

#include <bit>
#include <cstring>
#include <span>

namespace torchsmash::kernels {
namespace {

constexpr int64_t kQuadBytes = 4 * kPanelRows;

/// Calls `visit(step, column, count)` for each step of the row's panel that holds real columns.
template <typename Visit>
void for_each_step(const Panels& panels, int64_t row, const Visit& visit) {
  const PanelLayout& layout = panels.layout;
  const int64_t step_bytes = layout.step_bytes();
  const int64_t group_bytes = layout.padded_group() / kStepColumns * step_bytes;
  std::byte* const panel = panels.data + row / kPanelRows * layout.panel_bytes();
  for (int64_t group = 0, groups = layout.groups(); group < groups; ++group) {
    std::byte* step = panel + group * group_bytes;
    const int64_t end = group * layout.group_size + layout.group_length(group);
    for (int64_t column = group * layout.group_size; column < end; column += kStepColumns) {
      visit(step, column, std::min(kStepColumns, end - column));
      step += step_bytes;
    }
  }
}

/// Calls `visit(column, cell)` for each kept cell in a row of a squeezed matrix.
template <typename Visit>
void for_each_kept(const Panels& panels, int64_t row, const Visit& visit) {
  const uint32_t* const masks = panels.masks(row / kPanelRows);
  const uint32_t bit = 1U << (row % kPanelRows);
  const int64_t size = panels.layout.float_bytes();
  std::byte* cells = panels.data + panels.index()[row / kPanelRows] * size;
  for (int64_t column = 0, columns = panels.layout.columns; column < columns; ++column) {
    const uint32_t mask = masks[column];
    if ((mask & bit) != 0) visit(column, cells + std::popcount(mask & (bit - 1)) * size);
    cells += std::popcount(mask) * size;
  }
}

using StepCodes = std::array<uint8_t, kStepColumns>;

void store_codes(Cell cell, const StepCodes& codes, int64_t lane, std::byte* step) {
  std::array<uint32_t, 2> quads = {};
  std::memcpy(quads.data(), codes.data(), sizeof(quads));
  if (cell == Cell::kNibble) {
    quads[0] |= quads[1] << 4U;
  } else {
    std::memcpy(step + kQuadBytes + 4 * lane, &quads[1], 4);
  }
  std::memcpy(step + 4 * lane, quads.data(), 4);
}

StepCodes load_codes(Cell cell, const std::byte* step, int64_t lane) {
  std::array<uint32_t, 2> quads = {};
  std::memcpy(quads.data(), step + 4 * lane, 4);
  if (cell == Cell::kNibble) {
    quads = {quads[0] & 0x0F0F0F0FU, (quads[0] >> 4U) & 0x0F0F0F0FU};
  } else {
    std::memcpy(&quads[1], step + kQuadBytes + 4 * lane, 4);
  }
  StepCodes codes = {};
  std::memcpy(codes.data(), quads.data(), sizeof(quads));
  return codes;
}

uint16_t& half_cell(std::byte* step, int64_t column, int64_t lane) {
  return reinterpret_cast<uint16_t*>(step)[column * kPanelRows + lane];
}

float load_group(const PanelLayout& layout, const std::byte* array, int64_t index) {
  if (layout.float32_scales) return reinterpret_cast<const float*>(array)[index];
  return hwy::F32FromF16Mem(array + 2 * index);
}

float load_float(Cell type, const void* cell) {
  if (type == Cell::kFloat32) return *static_cast<const float*>(cell);
  return type == Cell::kFloat16 ? hwy::F32FromF16Mem(cell) : hwy::F32FromBF16Mem(cell);
}

void dequantize_floats(const Panels& panels, int64_t row, float* values) {
  const Cell type = panels.layout.cell;
  if (panels.layout.is_squeezed()) {
    std::fill_n(values, panels.layout.columns, 0.0F);
    for_each_kept(panels, row, [&](int64_t column, const std::byte* cell) {
      values[column] = load_float(type, cell);
    });
    return;
  }
  for_each_step(panels, row, [&](std::byte* step, int64_t column, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      values[column + i] = load_float(type, &half_cell(step, i, row % kPanelRows));
    }
  });
}

}  // namespace

void pack_mask(const Panels& panels, int64_t row, const uint8_t* kept) {
  uint32_t* const masks = panels.masks(row / kPanelRows);
  for (int64_t column = 0, columns = panels.layout.columns; column < columns; ++column) {
    masks[column] |= uint32_t{kept[column]} << (row % kPanelRows);
  }
}

void unpack_mask(const Panels& panels, int64_t row, uint8_t* kept) {
  const uint32_t* const masks = panels.masks(row / kPanelRows);
  for (int64_t column = 0, columns = panels.layout.columns; column < columns; ++column) {
    kept[column] = (masks[column] >> (row % kPanelRows)) & 1U;
  }
}

void build_index(const Panels& panels) {
  int64_t cells = 0;
  for (int64_t panel = 0; panel < panels.layout.panels(); ++panel) {
    panels.index()[panel] = cells;
    for (const uint32_t mask : std::span(panels.masks(panel), panels.layout.columns)) {
      cells += std::popcount(mask);
    }
  }
}

void pack_row(const Panels& panels, int64_t row, const void* cells) {
  const PanelLayout& layout = panels.layout;
  if (layout.is_squeezed()) {
    const int64_t size = layout.float_bytes();
    for_each_kept(panels, row, [&](int64_t column, std::byte* cell) {
      std::memcpy(cell, static_cast<const std::byte*>(cells) + column * size, size);
    });
    return;
  }
  const int64_t lane = row % kPanelRows;
  const auto store = [&](std::byte* step, int64_t column, int64_t count) {
    if (layout.has_codes()) {
      StepCodes codes = {};
      std::copy_n(static_cast<const uint8_t*>(cells) + column, count, codes.begin());
      store_codes(layout.cell, codes, lane, step);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      half_cell(step, i, lane) = static_cast<const uint16_t*>(cells)[column + i];
    }
  };
  for_each_step(panels, row, store);
}

void unpack_row(const Panels& panels, int64_t row, void* cells) {
  const PanelLayout& layout = panels.layout;
  if (layout.is_squeezed()) {
    const int64_t size = layout.float_bytes();
    std::memset(cells, 0, layout.columns * size);
    for_each_kept(panels, row, [&](int64_t column, const std::byte* cell) {
      std::memcpy(static_cast<std::byte*>(cells) + column * size, cell, size);
    });
    return;
  }
  const int64_t lane = row % kPanelRows;
  const auto load = [&](std::byte* step, int64_t column, int64_t count) {
    if (layout.has_codes()) {
      const StepCodes codes = load_codes(layout.cell, step, lane);
      std::copy_n(codes.begin(), count, static_cast<uint8_t*>(cells) + column);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      static_cast<uint16_t*>(cells)[column + i] = half_cell(step, i, lane);
    }
  };
  for_each_step(panels, row, load);
}

void pack_groups(const PanelLayout& layout, int64_t row, const float* values, std::byte* array) {
  const int64_t first = layout.scale_index(row, 0);
  for (int64_t group = 0, groups = layout.groups(); group < groups; ++group) {
    const int64_t index = first + group * kPanelRows;
    if (layout.float32_scales) {
      reinterpret_cast<float*>(array)[index] = values[group];
    } else {
      reinterpret_cast<hwy::float16_t*>(array)[index] = hwy::F16FromF32(values[group]);
    }
  }
}

void unpack_groups(const PanelLayout& layout, int64_t row, const std::byte* array, float* values) {
  const int64_t first = layout.scale_index(row, 0);
  for (int64_t group = 0, groups = layout.groups(); group < groups; ++group) {
    values[group] = load_group(layout, array, first + group * kPanelRows);
  }
}

void dequantize_row(const Panels& panels, int64_t row, float* values) {
  const PanelLayout& layout = panels.layout;
  if (!layout.has_codes()) {
    dequantize_floats(panels, row, values);
    return;
  }
  const std::byte* const scales = panels.scales();
  const std::byte* const shifts = panels.shifts();
  int64_t index = layout.scale_index(row, 0);
  int64_t group_end = 0;
  float scale = 0;
  float shift = layout.center;
  const auto decode = [&](std::byte* step, int64_t column, int64_t count) {
    if (column == group_end) {
      scale = load_group(layout, scales, index);
      if (layout.has_shifts()) shift = load_group(layout, shifts, index);
      index += kPanelRows;
      group_end += layout.group_size;
    }
    const StepCodes codes = load_codes(layout.cell, step, row % kPanelRows);
    for (int64_t i = 0; i < count; ++i) {
      const auto code = static_cast<float>(codes[i]);
      values[column + i] = layout.levels == Levels::kTable    ? scale * layout.table[codes[i]]
                           : layout.levels == Levels::kOffset ? scale * code + shift
                                                              : scale * (code - shift);
    }
  };
  for_each_step(panels, row, decode);
  if (!layout.masked) return;
  const uint32_t* const masks = panels.masks(row / kPanelRows);
  for (int64_t column = 0; column < layout.columns; ++column) {
    if (((masks[column] >> (row % kPanelRows)) & 1U) == 0) values[column] = 0;
  }
}

}  // namespace torchsmash::kernels
